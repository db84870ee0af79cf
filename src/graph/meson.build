sources = files(
  'custom.cpp',
  'dot.cpp',
  'graph.cpp',
  'operator_table.cpp',
  'roles.cpp',
  'summary.cpp',
  'upgrade.cpp',
)
