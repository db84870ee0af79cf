sources = files('client_test.cpp')
