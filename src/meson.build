includes = [public_includes, include_directories('.')]
# Hidden, so that the OpenSSL that libcurl brings keeps to its own.
hashes = declare_dependency(dependencies: crypto, link_args: '-Wl,--exclude-libs,libcrypto.a')
libraries = [sqlite, zlib, zstd, hashes, dependency('threads'), dependency('dl')]

kernel_flags = {'baseline': []}
if host_machine.cpu_family() == 'x86_64'
  kernel_flags += {'avx2': ['-mavx2']}
endif
kernels = []
foreach name, flags : kernel_flags
  kernels += static_library(
    'xxh3_' + name,
    'base/xxh3.cpp',
    cpp_args: flags + ['-DMSTORE_XXH3_KERNEL=xxh3_' + name],
    include_directories: includes,
    gnu_symbol_visibility: 'inlineshidden',
    # Sanitised, hashing would take most of the tests' time.
    override_options: ['optimization=3', 'b_sanitize=none'],
    pic: true,
  )
endforeach

# A library for each group of folders, so that a unity build joins only files that belong together, and parses the
# standard headers few times.
parts = []
foreach folders : [
  ['base', 'os'],
  ['tensor', 'tree', 'model'],
  ['transform', 'graph'],
  ['device'],
  ['arena', 'store'],
  ['coding'],
  ['net', 'remote/backends'],
  ['remote'],
  ['transfer'],
  ['sharded'],
  ['checkpoint'],
  ['hub'],
  ['formats'],
  ['formats/mxnet'],
  ['formats/bigdl'],
  ['api'],
]
  joined = []
  foreach folder : folders
    subdir(folder)
    joined += sources
  endforeach
  if joined.length() == 0
    continue
  endif
  parts += static_library(
    folders[-1].underscorify(),
    joined,
    include_directories: includes,
    dependencies: libraries + schema_dep,
    gnu_symbol_visibility: 'inlineshidden',
    override_options: folders[0] in ['net', 'hub'] ? lightly_optimised : [],
    pic: true,
  )
endforeach

core = static_library('mstore_core', link_whole: parts + kernels, pic: true)
# The command, the bindings and the tests carry their own copy, and may use its internals.
core_dep = declare_dependency(link_with: core, include_directories: includes, dependencies: libraries + schema_dep)

if not wheel
  library = shared_library(
    'mstore',
    link_whole: parts + kernels,
    dependencies: libraries,
    link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
    link_depends: 'exports.map',
    version: meson.project_version(),
    # Changes whenever a public struct grows, since a program holds those by value.
    soversion: '0.2',
    install: true,
  )
  mstore_dep = declare_dependency(link_with: library, include_directories: public_includes)
  meson.override_dependency('mstore', mstore_dep)
  install_subdir('../include/mstore', install_dir: get_option('includedir'))
  import('pkgconfig').generate(library, description: 'A memory-mapped, zero-copy model store')
endif
