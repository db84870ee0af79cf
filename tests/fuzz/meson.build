# libFuzzer comes with clang. tools/fuzz makes the instrumented build.
if cpp.get_id() == 'clang'
  executable(
    'fuzz_model_file',
    'fuzz_model_file.cpp',
    dependencies: core_dep,
    link_args: '-fsanitize=fuzzer',
    build_by_default: false,
  )
endif
