sources = files(
  'arrangement.cpp',
  'description.cpp',
  'description_builder.cpp',
  'diff.cpp',
  'graph_tables.cpp',
  'grouping.cpp',
  'model.cpp',
  'model_id.cpp',
  'source.cpp',
)
