sources = files(
  'base/digest.cpp',
  'base/error.cpp',
  'base/parallel.cpp',
  'base/report.cpp',
  'base/text.cpp',
  'os/block_writer.cpp',
  'os/file.cpp',
  'os/file_lock.cpp',
  'os/file_system.cpp',
  'os/mapping.cpp',
  'os/staged_file.cpp',
  'model/arrangement.cpp',
  'model/description.cpp',
  'model/description_builder.cpp',
  'model/diff.cpp',
  'model/dtype.cpp',
  'model/footprint.cpp',
  'model/grouping.cpp',
  'model/layout.cpp',
  'model/memory.cpp',
  'model/model.cpp',
  'model/model_id.cpp',
  'model/names.cpp',
  'model/numbers.cpp',
  'model/source.cpp',
  'model/statistics.cpp',
  'model/tensor.cpp',
  'model/tree_decoder.cpp',
  'model/tree_edit.cpp',
  'model/tree_encoder.cpp',
  'model/value.cpp',
  'arena/chunk_writer.cpp',
  'arena/container.cpp',
  'arena/manifest.cpp',
  'arena/mapped_source.cpp',
  'arena/model_file.cpp',
  'arena/segment.cpp',
  'arena/stored_model.cpp',
  'store/census.cpp',
  'store/directory.cpp',
  'store/gc.cpp',
  'store/history.cpp',
  'store/index.cpp',
  'store/locks.cpp',
  'store/ref_syntax.cpp',
  'store/relocation.cpp',
  'store/snapshot.cpp',
  'store/transaction.cpp',
  'store/usage.cpp',
  'store/verify.cpp',
  'formats/folder_layout.cpp',
  'formats/folder_reader.cpp',
  'formats/folder_writer.cpp',
  'formats/foreign_source.cpp',
  'formats/input.cpp',
  'formats/json.cpp',
  'formats/output.cpp',
  'formats/registry.cpp',
  'formats/safetensors.cpp',
  'formats/shard_index.cpp',
  'api/derive.cpp',
  'api/files.cpp',
  'api/plain.cpp',
  'api/sources.cpp',
  'api/store.cpp',
  'api/writer.cpp',
)

includes = [public_includes, include_directories('.')]
libraries = [sqlite, dependency('threads')]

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

core = static_library(
  'mstore_core',
  sources,
  include_directories: includes,
  dependencies: libraries + schema_dep,
  link_whole: kernels,
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
)
# The command, the bindings and the tests carry their own copy, and may use its internals.
core_dep = declare_dependency(link_with: core, include_directories: includes, dependencies: libraries + schema_dep)

if not wheel
  library = shared_library(
    'mstore',
    link_whole: core,
    dependencies: libraries,
    link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
    link_depends: 'exports.map',
    version: meson.project_version(),
    install: true,
  )
  mstore_dep = declare_dependency(link_with: library, include_directories: public_includes)
  meson.override_dependency('mstore', mstore_dep)
  install_subdir('../include/mstore', install_dir: get_option('includedir'))
  import('pkgconfig').generate(library, description: 'A memory-mapped, zero-copy model store')
endif
