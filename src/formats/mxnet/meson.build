sources = files(
  'format.cpp',
)
