command = executable(
  'mstore',
  'command_line.cpp',
  'console.cpp',
  'diff.cpp',
  'duration.cpp',
  'folding.cpp',
  'hints.cpp',
  'history.cpp',
  'inspect.cpp',
  'listing.cpp',
  'main.cpp',
  'models.cpp',
  'table.cpp',
  'targets.cpp',
  'terminal.cpp',
  'transfers.cpp',
  'tree.cpp',
  'upkeep.cpp',
  dependencies: core_dep,
  override_options: lightly_optimised,
  install: true,
)

# A wheel's data directory is the environment's prefix, and it has none for manuals.
share = wheel ? get_option('datadir') / 'share' : get_option('datadir')
install_data('mstore.bash', rename: 'mstore', install_dir: share / 'bash-completion/completions')
if wheel
  install_data('mstore.1', install_dir: share / 'man/man1')
else
  install_man('mstore.1')
endif
