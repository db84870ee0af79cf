sources = files(
  'block_writer.cpp',
  'context.cpp',
  'file.cpp',
  'file_lock.cpp',
  'file_system.cpp',
  'gathered_reads.cpp',
  'mapping.cpp',
  'staged_file.cpp',
  'url.cpp',
)
