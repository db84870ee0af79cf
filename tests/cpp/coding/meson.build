sources = files('coding_test.cpp', 'distance_test.cpp', 'format_test.cpp')
