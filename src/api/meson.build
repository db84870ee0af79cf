sources = files(
  'derive.cpp',
  'files.cpp',
  'mxnet.cpp',
  'plain.cpp',
  'quantize.cpp',
  'sources.cpp',
  'store.cpp',
  'writer.cpp',
)
