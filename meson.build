project(
  'mstore',
  version: '0.2.0',
  license: 'Apache-2.0',
  meson_version: '>=1.0.0',
  default_options: ['cpp_std=c++20', 'buildtype=release', 'warning_level=2', 'b_ndebug=if-release'],
)

subdir('tools/needs')
cpp = meson.get_compiler('cpp')
wheel = get_option('wheel')

add_project_arguments(
  '-Wshadow',
  '-Wconversion',
  # Designated initialisers leave out what has a default.
  '-Wno-missing-field-initializers',
  '-DMSTORE_VERSION="@0@"'.format(meson.project_version()),
  language: 'cpp',
)
if cpp.get_id() == 'gcc'
  # g++ 12 raises these falsely inside std::string and std::variant.
  add_project_arguments('-Wno-restrict', '-Wno-maybe-uninitialized', language: 'cpp')
  # From g++ 13, this is raised for any look-up that returns a reference and takes a temporary key.
  add_project_arguments(cpp.get_supported_arguments('-Wno-dangling-reference'), language: 'cpp')
endif

# For code that runs once a call or a request, where optimising more would only lengthen the build.
lightly_optimised = get_option('optimization') in ['2', '3'] ? ['optimization=1'] : []

public_includes = include_directories('include')
subdir('schema')
subdir('src')
subdir('tools/cli')
# What the Python and Perl tests need.
products = wheel ? [command] : [command, library]
if get_option('python') or with_perl
  subdir('bindings')
endif
if get_option('tests')
  subdir('tests')
  alias_target('products', products, backend_driver)
endif
