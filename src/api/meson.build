sources = files(
  'derive.cpp',
  'files.cpp',
  'plain.cpp',
  'sources.cpp',
  'store.cpp',
  'writer.cpp',
)
