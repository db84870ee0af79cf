sources = files(
  'decoder.cpp',
  'edit.cpp',
  'encoder.cpp',
  'names.cpp',
  'records.cpp',
  'subtree.cpp',
  'tables.cpp',
  'value.cpp',
)
