sources = files(
  'block_writer.cpp',
  'file.cpp',
  'file_lock.cpp',
  'file_system.cpp',
  'mapping.cpp',
  'staged_file.cpp',
)
