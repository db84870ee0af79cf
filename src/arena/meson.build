sources = files(
  'chunk_writer.cpp',
  'container.cpp',
  'manifest.cpp',
  'mapped_source.cpp',
  'model_file.cpp',
  'segment.cpp',
  'stored_model.cpp',
)
