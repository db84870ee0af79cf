mstore_tests = executable(
  'mstore_tests',
  files(
    'damage_test.cpp',
    'faults_test.cpp',
    'model_test.cpp',
    'races_test.cpp',
    'random_test.cpp',
    'simulated_disk.cpp',
    'store_test.cpp',
    'support.cpp',
  ),
  dependencies: [core_dep, gtest],
  # Optimising GoogleTest's macros takes longer than running them.
  override_options: ['optimization=0'],
)
test('core', mstore_tests, timeout: 1800)
