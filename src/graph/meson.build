sources = files(
  'graph.cpp',
  'operator_table.cpp',
)
