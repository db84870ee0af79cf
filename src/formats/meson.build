sources = files(
  'folder_layout.cpp',
  'folder_reader.cpp',
  'folder_writer.cpp',
  'foreign_source.cpp',
  'input.cpp',
  'json.cpp',
  'output.cpp',
  'registry.cpp',
  'safetensors.cpp',
  'shard_index.cpp',
)
