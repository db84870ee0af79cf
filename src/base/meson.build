sources = files(
  'digest.cpp',
  'error.cpp',
  'parallel.cpp',
  'report.cpp',
  'text.cpp',
)
