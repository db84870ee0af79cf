command = executable(
  'mstore',
  'commands.cpp',
  'folding.cpp',
  'inspect.cpp',
  'main.cpp',
  'quantize.cpp',
  'terminal.cpp',
  dependencies: core_dep,
  install: true,
)
