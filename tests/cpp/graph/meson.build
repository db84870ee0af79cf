graph_tests = executable('graph_tests', 'graph_test.cpp', 'ops_test.cpp', dependencies: [core_dep, gtest])
test('graph', graph_tests, timeout: 300)
