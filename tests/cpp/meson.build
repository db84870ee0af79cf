mstore_tests = executable(
  'mstore_tests',
  files(
    'store/damage_test.cpp',
    'store/faults_test.cpp',
    'arena/reading_test.cpp',
    'store/races_test.cpp',
    'store/random_test.cpp',
    'support/simulated_disk.cpp',
    'store/store_test.cpp',
    'support/support.cpp',
  ),
  dependencies: [core_dep, gtest],
  # Optimising GoogleTest's macros takes longer than running them.
  override_options: ['optimization=0'],
)
test('core', mstore_tests, timeout: 1800)
