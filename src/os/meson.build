sources = files(
  'block_writer.cpp',
  'context.cpp',
  'eviction.cpp',
  'file.cpp',
  'file_lock.cpp',
  'file_system.cpp',
  'gathered_reads.cpp',
  'mapping.cpp',
  'populate.cpp',
  'scattered_writer.cpp',
  'staged_file.cpp',
  'url.cpp',
)
