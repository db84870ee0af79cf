sources = files(
  'bus_thread.cpp',
  'cargo.cpp',
  'download.cpp',
  'upload.cpp',
)
