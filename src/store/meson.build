sources = files(
  'directory.cpp',
  'history.cpp',
  'index.cpp',
  'locks.cpp',
  'ref_syntax.cpp',
  'snapshot.cpp',
  'transaction.cpp',
  'upkeep/census.cpp',
  'upkeep/gc.cpp',
  'upkeep/relocation.cpp',
  'upkeep/usage.cpp',
  'upkeep/verify.cpp',
)
