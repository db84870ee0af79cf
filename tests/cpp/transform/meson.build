test('transform', executable('transform_test', 'transform_test.cpp', dependencies: [core_dep, gtest]))
