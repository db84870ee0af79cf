swig_includes = include_directories('swig')
facade = static_library(
  'facade',
  'swig/checkpoint_facade.cpp',
  'swig/device_facade.cpp',
  'swig/facade.cpp',
  'swig/graph_facade.cpp',
  'swig/packed_graph.cpp',
  'swig/place_facade.cpp',
  'swig/sharded_facade.cpp',
  'swig/spark_facade.cpp',
  'swig/transform_facade.cpp',
  dependencies: core_dep,
  gnu_symbol_visibility: 'inlineshidden',
  pic: true,
  build_by_default: false,
)
facade_dep = declare_dependency(link_with: facade, dependencies: core_dep, include_directories: swig_includes)
swig_command = [swig, '-c++', '-DSWIGWORDSIZE64', '-I' + meson.current_source_dir() / 'swig']
if get_option('werror')
  swig_command += '-Werror'
endif
swig_interface = files('swig/mstore.i')
# SWIG's output is not ours to keep free of warnings.
generated_code_args = ['-w']

if get_option('python')
  subdir('python')
endif
if with_perl
  subdir('perl')
endif
