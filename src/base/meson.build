sources = files(
  'cpu_quota.cpp',
  'digest.cpp',
  'error.cpp',
  'fork.cpp',
  'parallel.cpp',
  'report.cpp',
  'text.cpp',
  'threads.cpp',
)
