sources = files(
  'cpu_quota.cpp',
  'digest.cpp',
  'error.cpp',
  'fork.cpp',
  'globs.cpp',
  'parallel.cpp',
  'report.cpp',
  'text.cpp',
  'threads.cpp',
)
