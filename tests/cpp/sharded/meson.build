sources = files(
  'plan_test.cpp',
  'sharded_save_test.cpp',
)
