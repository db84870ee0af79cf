sources = files(
  'census.cpp',
  'directory.cpp',
  'gc.cpp',
  'history.cpp',
  'index.cpp',
  'locks.cpp',
  'ref_syntax.cpp',
  'relocation.cpp',
  'snapshot.cpp',
  'transaction.cpp',
  'usage.cpp',
  'verify.cpp',
)
