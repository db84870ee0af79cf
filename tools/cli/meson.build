command = executable(
  'mstore',
  'command_line.cpp',
  'commands.cpp',
  'folding.cpp',
  'inspect.cpp',
  'main.cpp',
  'targets.cpp',
  'terminal.cpp',
  dependencies: core_dep,
  install: true,
)

if not wheel
  install_man('mstore.1')
  install_data('mstore.bash', rename: 'mstore', install_dir: get_option('datadir') / 'bash-completion/completions')
endif
