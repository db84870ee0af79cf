# Libraries, so that a unity build compiles these folders apart.
suites = []
foreach folder : ['coding', 'device', 'net', 'remote', 'cache', 'sharded', 'checkpoint']
  subdir(folder)
  if sources.length() == 0
    continue
  endif
  suites += static_library(
    folder + '_tests',
    sources,
    dependencies: [core_dep, gtest],
    override_options: ['optimization=0'],
  )
endforeach

mstore_tests = executable(
  'mstore_tests',
  files(
    'arena/budget_test.cpp',
    'arena/reading_test.cpp',
    'base/cpu_quota_test.cpp',
    'base/globs_test.cpp',
    'formats/inflater_test.cpp',
    'formats/unmapped_file_test.cpp',
    'graph/graph_test.cpp',
    'graph/ops_test.cpp',
    'model/catalog_test.cpp',
    'store/checkout_faults_test.cpp',
    'store/commit_test.cpp',
    'store/damage_test.cpp',
    'store/faults_test.cpp',
    'store/races_test.cpp',
    'store/random_test.cpp',
    'store/store_test.cpp',
    'store/waiting_test.cpp',
    'support/minio.cpp',
    'support/simulated_disk.cpp',
    'support/support.cpp',
    'transfer/copy_test.cpp',
    'transfer/delivery_test.cpp',
    'transfer/shipment_test.cpp',
    'transfer/transfer_test.cpp',
    'transform/transform_test.cpp',
    'tree/edit_test.cpp',
    'tree/records_test.cpp',
  ),
  link_whole: suites,
  dependencies: [core_dep, gtest],
  # Optimising GoogleTest's macros takes longer than running them.
  override_options: ['optimization=0'],
)
# The Python tests of back ends call them through this.
backend_driver = executable(
  'backend_driver',
  'support/backend_driver.cpp',
  dependencies: core_dep,
  override_options: ['optimization=0'],
)
test('core', mstore_tests, timeout: 1800)
