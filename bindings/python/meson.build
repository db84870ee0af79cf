numpy_query = run_command(python, '-c', 'import numpy; print(numpy.get_include())', check: false)
assert(numpy_query.returncode() == 0, 'NumPy is missing; run: @0@ -m pip install numpy'.format(python.full_path()))
numpy_include = numpy_query.stdout().strip()
python_deps = [
  facade_dep,
  python.dependency(static: false).as_system(),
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

# The stable ABI has the buffer protocol from 3.11. Our own code always keeps to it, so that it is what the tests run.
stable_abi = python.language_version().version_compare('>=3.11') and python.get_variable('Py_GIL_DISABLED', 0) != 1
python_glue = static_library(
  'python_glue',
  'call.cpp',
  'devices.cpp',
  'dlpack.cpp',
  'from_python.cpp',
  'parking.cpp',
  'script.cpp',
  'to_python.cpp',
  cpp_args: stable_abi ? ['-DPy_LIMITED_API=0x030b0000'] : [],
  dependencies: python_deps,
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
)

extension = {
  'cpp_args': generated_code_args,
  'override_options': lightly_optimised,
  'link_with': python_glue,
  'link_args': '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  'link_depends': 'exports.map',
  'dependencies': python_deps,
  'subdir': 'mstore',
  'install': true,
}
# SWIG's code keeps to it from 4.2.
if stable_abi and swig.version().version_compare('>=4.2') and meson.version().version_compare('>=1.3')
  products += python.extension_module('_mstore', python_wrapper[0], limited_api: '3.11', kwargs: extension)
else
  products += python.extension_module('_mstore', python_wrapper[0], kwargs: extension)
endif

install_subdir(
  'mstore',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: '__pycache__',
)
