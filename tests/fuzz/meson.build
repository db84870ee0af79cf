# libFuzzer comes with clang. tools/fuzz makes the instrumented build.
if cpp.get_id() == 'clang'
  foreach name : [
    'codings',
    'folder',
    'model_file',
    'network_text',
    'remote',
  ]
    executable(
      'fuzz_' + name,
      'fuzz_' + name + '.cpp',
      dependencies: core_dep,
      link_args: '-fsanitize=fuzzer',
      build_by_default: false,
    )
  endforeach
endif
