sources = files(
  'decoder.cpp',
  'edit.cpp',
  'encoder.cpp',
  'names.cpp',
  'tables.cpp',
  'value.cpp',
)
