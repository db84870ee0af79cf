sources = files(
  'backing.cpp',
  'converted_view.cpp',
  'dtype.cpp',
  'footprint.cpp',
  'layout.cpp',
  'memory.cpp',
  'numbers.cpp',
  'statistics.cpp',
  'tensor.cpp',
)
