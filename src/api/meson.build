sources = files(
  'cache.cpp',
  'derive.cpp',
  'files.cpp',
  'import.cpp',
  'mxnet.cpp',
  'plain.cpp',
  'quantize.cpp',
  'remote.cpp',
  'sources.cpp',
  'store.cpp',
  'watch.cpp',
  'writer.cpp',
)
