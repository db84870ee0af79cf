sources = files(
  'arrays.cpp',
  'checkpoint.cpp',
  'format.cpp',
  'matching.cpp',
  'params_reader.cpp',
  'params_writer.cpp',
  'sparse.cpp',
  'symbol_reader.cpp',
  'symbol_writer.cpp',
)
