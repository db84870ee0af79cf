sources = files(
  'derive.cpp',
  'files.cpp',
  'import.cpp',
  'mxnet.cpp',
  'plain.cpp',
  'quantize.cpp',
  'remote.cpp',
  'sources.cpp',
  'store.cpp',
  'writer.cpp',
)
