# A library for each folder, so that a unity build joins only files that belong together.
test_parts = []
foreach folder, names : {
  'arena': [
    'budget_test.cpp',
    'reading_test.cpp',
  ],
  'base': [
    'cpu_quota_test.cpp',
    'globs_test.cpp',
  ],
  'formats': [
    'inflater_test.cpp',
    'unmapped_file_test.cpp',
  ],
  'graph': [
    'graph_test.cpp',
    'ops_test.cpp',
  ],
  'model': [
    'catalog_test.cpp',
  ],
  'store': [
    'commit_test.cpp',
    'damage_test.cpp',
    'faults_test.cpp',
    'races_test.cpp',
    'random_test.cpp',
    'store_test.cpp',
    'waiting_test.cpp',
  ],
  'support': [
    'simulated_disk.cpp',
    'support.cpp',
  ],
  'transfer': [
    'copy_test.cpp',
    'delivery_test.cpp',
    'shipment_test.cpp',
    'transfer_test.cpp',
  ],
  'transform': [
    'transform_test.cpp',
  ],
  'tree': [
    'edit_test.cpp',
  ],
}
  sources = []
  foreach name : names
    sources += files(folder / name)
  endforeach
  test_parts += static_library(
    'tests_' + folder.underscorify(),
    sources,
    dependencies: [core_dep, gtest],
    # Optimising GoogleTest's macros takes longer than running them.
    override_options: ['optimization=0'],
  )
endforeach

test('core', executable('mstore_tests', link_whole: test_parts, dependencies: [core_dep, gtest]), timeout: 1800)
