sources = files(
  'digest.cpp',
  'error.cpp',
  'fork_safe_mutex.cpp',
  'parallel.cpp',
  'report.cpp',
  'text.cpp',
)
