sources = files(
  'deltas_test.cpp',
  'hostile_test.cpp',
  'moving_test.cpp',
  'remote_faults_test.cpp',
  'remote_races_test.cpp',
  'remote_support.cpp',
)
