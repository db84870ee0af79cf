sources = files(
  'ring_test.cpp',
)
