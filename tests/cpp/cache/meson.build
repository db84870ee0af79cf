sources = files(
  'cache_test.cpp',
  'watch_test.cpp',
)
