sources = files(
  'cpu_quota.cpp',
  'digest.cpp',
  'error.cpp',
  'fork.cpp',
  'globs.cpp',
  'parallel.cpp',
  'report.cpp',
  'sha256.cpp',
  'text.cpp',
  'threads.cpp',
  'variables.cpp',
)
