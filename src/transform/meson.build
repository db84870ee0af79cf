sources = files(
  'rearrange.cpp',
  'rowwise.cpp',
)
