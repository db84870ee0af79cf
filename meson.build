project(
  'mstore',
  'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.0.0',
  default_options: ['cpp_std=c++20', 'buildtype=release', 'warning_level=2', 'b_ndebug=if-release'],
)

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

flatc = find_program('flatc', required: false)
sqlite = dependency('sqlite3', required: false)
zlib = dependency('zlib', required: false)
found = {
  'zlib1g-dev': zlib.found(),
  'libprotozero-dev': cpp.has_header('protozero/pbf_reader.hpp'),
  'flatbuffers-compiler': flatc.found(),
  'libsqlite3-dev': sqlite.found(),
  'libflatbuffers-dev': cpp.has_header('flatbuffers/flatbuffers.h'),
  'libboost-dev': cpp.has_header('boost/interprocess/mapped_region.hpp'),
  'libxxhash-dev': cpp.has_header('xxhash.h'),
  'nlohmann-json3-dev': cpp.has_header('nlohmann/json.hpp'),
  'libcli11-dev': cpp.has_header('CLI/CLI.hpp'),
}
missing = []
foreach package, present : found
  missing += present ? [] : [package]
endforeach
if missing.length() > 0
  error('build dependencies are missing; run: sudo apt-get install pkg-config ' + ' '.join(missing))
endif

public_includes = include_directories('include')
subdir('schema')
subdir('src')
subdir('tools/cli')
subdir('bindings')
if get_option('tests')
  subdir('tests')
endif
