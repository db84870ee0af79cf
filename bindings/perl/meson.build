perl_query = '''
  use v5.36; use Config; use PDL::Core::Dev;
  my $pdl = PDL::Core::Dev::PDL_INCLUDE() =~ s/^"?-I"?|"$//gr;
  say for "$Config{archlibexp}/CORE", $pdl, $Config{installsitearch}, $Config{ccflags};
'''
perl_facts = run_command(perl, '-e', perl_query, check: true).stdout().split('\n')

perl_dir = get_option('perl_dir')
if perl_dir == ''
  perl_dir = perl_facts[2].startswith(get_option('prefix') / '') ? perl_facts[2] : 'lib/perl5'
endif
perl_deps = [
  facade_dep,
  declare_dependency(compile_args: ['-isystem' + perl_facts[0], '-isystem' + perl_facts[1]] + perl_facts[3].split()),
]

perl_wrapper = custom_target(
  'perl_wrapper',
  input: swig_interface,
  output: ['wrapper.cpp', 'Native.pm'],
  depfile: 'wrapper.d',
  command: swig_command + [
    '-perl5', '-module', 'MStore::Native', '-I' + meson.current_source_dir(),
    '-MD', '-MF', '@DEPFILE@', '-o', '@OUTPUT0@', '-outdir', '@OUTDIR@', '@INPUT@',
  ],
  install: true,
  install_dir: [false, perl_dir / 'MStore'],
  install_tag: ['devel', 'perl'],
)

perl_glue = static_library(
  'perl_glue',
  'call.cpp',
  'from_perl.cpp',
  'ndarray.c',
  'script.cpp',
  'to_perl.cpp',
  dependencies: perl_deps,
  gnu_symbol_visibility: 'inlineshidden',
  # Each file must include its C++ headers before Perl's.
  override_options: ['unity=off'],
  pic: true,
)

perl_module = shared_module(
  'Native',
  perl_wrapper[0],
  name_prefix: '',
  cpp_args: generated_code_args,
  override_options: lightly_optimised,
  link_with: perl_glue,
  link_args: '-Wl,--exclude-libs,ALL',
  dependencies: perl_deps,
  install: true,
  install_dir: perl_dir / 'auto/MStore/Native',
  install_tag: 'perl',
)

install_subdir('lib', install_dir: perl_dir, install_tag: 'perl', strip_directory: true)

# The whole module in one folder, for `perl -I` without installing.
products += custom_target(
  'perl_lib',
  input: [perl_module, perl_wrapper[1]],
  output: 'lib',
  command: [
    'sh', '-ec', 'rm -rf "$0"; cp -R "$1" "$0"; install -Dt "$0/auto/MStore/Native" "$2"; cp "$3" "$0/MStore"',
    '@OUTPUT@', meson.current_source_dir() / 'lib', '@INPUT@',
  ],
  depend_files: [
    'lib/MStore.pm',
    'lib/MStore/Arguments.pm',
    'lib/MStore/Cache.pm',
    'lib/MStore/Checkpointer.pm',
    'lib/MStore/Error.pm',
    'lib/MStore/Graph.pm',
    'lib/MStore/History.pm',
    'lib/MStore/Model.pm',
    'lib/MStore/MXNet.pm',
    'lib/MStore/Ops.pm',
    'lib/MStore/Place.pm',
    'lib/MStore/Remote.pm',
    'lib/MStore/Save.pm',
    'lib/MStore/Store.pm',
    'lib/MStore/Values.pm',
    'lib/MStore/Version.pm',
    'lib/MStore/Watch.pm',
    'lib/MStore/Writer.pm',
  ],
  build_by_default: true,
)
