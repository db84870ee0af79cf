sources = files(
  'cast.cpp',
  'rearrange.cpp',
  'rowwise.cpp',
)
