numpy_query = run_command(python, '-c', 'import numpy; print(numpy.get_include())', check: false)
assert(numpy_query.returncode() == 0, 'NumPy is missing; run: @0@ -m pip install numpy'.format(python.full_path()))
numpy_include = numpy_query.stdout().strip()
python_deps = [
  facade_dep,
  python.dependency().as_system(),
  declare_dependency(compile_args: ['-isystem', numpy_include]),
]

python_wrapper = custom_target(
  'python_wrapper',
  input: swig_interface,
  output: ['wrapper.cpp', '_swig.py'],
  depfile: 'wrapper.d',
  command: swig_command + [
    '-python', '-module', '_swig', '-interface', '_mstore', '-I' + meson.current_source_dir(),
    '-MD', '-MF', '@DEPFILE@', '-o', '@OUTPUT0@', '-outdir', '@OUTDIR@', '@INPUT@',
  ],
  install: true,
  install_dir: [false, python.get_install_dir() / 'mstore'],
  install_tag: ['devel', 'python-runtime'],
)

python_glue = static_library(
  'python_glue',
  'call.cpp',
  'devices.cpp',
  'dlpack.cpp',
  'from_python.cpp',
  'parking.cpp',
  'script.cpp',
  'to_python.cpp',
  dependencies: python_deps,
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
)

products += python.extension_module(
  '_mstore',
  python_wrapper[0],
  cpp_args: generated_code_args,
  link_with: python_glue,
  link_args: '-Wl,--exclude-libs,ALL',
  dependencies: python_deps,
  subdir: 'mstore',
  install: true,
)

install_subdir(
  'mstore',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: '__pycache__',
)
