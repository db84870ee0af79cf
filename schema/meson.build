# Generated at build time, since each header is tied to the installed FlatBuffers version.
schema_headers = custom_target(
  'schema',
  input: ['graph.fbs', 'model.fbs', 'arena.fbs', 'store.fbs', 'transfer.fbs', 'remote.fbs'],
  output: [
    'graph_generated.h',
    'model_generated.h',
    'arena_generated.h',
    'store_generated.h',
    'transfer_generated.h',
    'remote_generated.h',
  ],
  command: [flatc, '--cpp', '--scoped-enums', '--gen-mutable', '--cpp-std', 'c++17', '-o', '@OUTDIR@', '@INPUT@'],
)
schema_dep = declare_dependency(
  sources: schema_headers,
  compile_args: ['-isystem', meson.current_build_dir()],
)
