# libFuzzer comes with clang. tools/fuzz makes the instrumented build.
if cpp.get_id() == 'clang'
  foreach fuzzer : ['fuzz_model_file', 'fuzz_codings']
    executable(fuzzer, fuzzer + '.cpp', dependencies: core_dep, link_args: '-fsanitize=fuzzer', build_by_default: false)
  endforeach
endif
