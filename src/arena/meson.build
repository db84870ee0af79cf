sources = files(
  'budget.cpp',
  'chunk_writer.cpp',
  'container.cpp',
  'manifest.cpp',
  'mapped_source.cpp',
  'model_file.cpp',
  'old_bytes.cpp',
  'plan.cpp',
  'segment.cpp',
  'segment_writer.cpp',
  'stored_model.cpp',
)
