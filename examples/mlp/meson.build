project('mlp', 'cpp', default_options: ['cpp_std=c++20'])

# Finds an installed mstore, or else builds subprojects/mstore.
executable('mlp', 'mlp.cpp', dependencies: dependency('mstore', fallback: 'mstore'))
