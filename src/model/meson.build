sources = files(
  'arrangement.cpp',
  'carried_tree.cpp',
  'catalog.cpp',
  'description.cpp',
  'description_builder.cpp',
  'description_format.cpp',
  'diff.cpp',
  'graph_tables.cpp',
  'grouping.cpp',
  'model.cpp',
  'model_id.cpp',
  'source.cpp',
)
