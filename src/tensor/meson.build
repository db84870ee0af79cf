sources = files(
  'backing.cpp',
  'converted_view.cpp',
  'dtype.cpp',
  'far_view.cpp',
  'footprint.cpp',
  'layout.cpp',
  'memory.cpp',
  'numbers.cpp',
  'statistics.cpp',
  'tensor.cpp',
)
