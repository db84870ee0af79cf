sources = files(
  'backup.cpp',
  'capture.cpp',
  'job_history.cpp',
  'workers.cpp',
)
