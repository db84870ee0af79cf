sources = files(
  'decode.cpp',
  'distance.cpp',
  'encode.cpp',
  'grouped.cpp',
  'sample.cpp',
  'scratch.cpp',
  'sparse.cpp',
  'streams.cpp',
)

foreach name, flags : kernel_flags
  kernels += static_library(
    'coding_' + name,
    'kernels.cpp',
    cpp_args: flags + ['-DMSTORE_CODING_KERNELS=kernels_' + name],
    include_directories: includes,
    gnu_symbol_visibility: 'inlineshidden',
    override_options: ['optimization=3', 'b_sanitize=none'],
    pic: true,
  )
endforeach
