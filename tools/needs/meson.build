# Looks for everything that this build needs before it fails, so that one apt line mends it. The keys are Debian's packages.
found = {'g++': add_languages('cpp', native: false, required: false)}

headers = {
  'libboost-dev': 'boost/interprocess/mapped_region.hpp',
  'libcli11-dev': 'CLI/CLI.hpp',
  'libcurl4-openssl-dev': 'curl/curl.h',
  'libflatbuffers-dev': 'flatbuffers/flatbuffers.h',
  'libprotozero-dev': 'protozero/pbf_reader.hpp',
  'libxxhash-dev': 'xxhash.h',
  'nlohmann-json3-dev': 'nlohmann/json.hpp',
}
foreach package, header : headers
  found += {package: found['g++'] and meson.get_compiler('cpp').has_header(header)}
endforeach

flatc = find_program('flatc', required: false)
sqlite = dependency('sqlite3', method: 'pkg-config', required: false)
zlib = dependency('zlib', method: 'pkg-config', required: false)
zstd = dependency('libzstd', method: 'pkg-config', required: false)
# Only for its hashes, which are a few kilobytes of it.
crypto = dependency('libcrypto', method: 'pkg-config', static: true, required: false)
found += {
  'libssl-dev': crypto.found(),
  'libzstd-dev': zstd.found(),
  'flatbuffers-compiler': flatc.found(),
  'libsqlite3-dev': sqlite.found(),
  'zlib1g-dev': zlib.found(),
  'pkg-config': sqlite.found() or find_program('pkg-config', required: false).found(),
}

swig = find_program('swig', required: false)

if get_option('python')
  python = import('python').find_installation(pure: false, required: false)
  found += {
    'swig': swig.found(),
    'python3-dev': python.found() and import('fs').is_file(python.get_path('include') / 'Python.h'),
  }
endif

# A project that embeds the library gets the Perl module only by asking for it.
perl_option = get_option('perl').disable_auto_if(meson.is_subproject())
with_perl = false
if perl_option.allowed()
  perl = find_program('perl', required: false)
  # PDL's headers compile only as C.
  perl_found = {
    'gcc': add_languages('c', native: false, required: false),
    'swig': swig.found(),
    'libperl-dev': perl.found() and run_command(
      perl, '-MConfig', '-e', 'use v5.36; -f "$Config{archlibexp}/CORE/perl.h" or exit 1', check: false,
    ).returncode() == 0,
    'pdl': perl.found() and run_command(perl, '-MPDL::Core::Dev', '-e1', check: false).returncode() == 0,
  }
  with_perl = true
  foreach package, present : perl_found
    with_perl = with_perl and present
  endforeach
  if perl_option.enabled()
    found += perl_found
  elif not with_perl
    message('Not building the Perl module; -Dperl=enabled tells what it lacks')
  endif
endif

if get_option('tests')
  gtest = [
    dependency('gtest', main: true, include_type: 'system', required: false),
    dependency('gmock', required: false),
  ]
  found += {'libgtest-dev': gtest[0].found(), 'libgmock-dev': gtest[1].found()}
endif

missing = []
foreach package, present : found
  missing += present ? [] : [package]
endforeach
if missing.length() > 0
  error('build dependencies are missing; run: sudo apt-get install ' + ' '.join(missing))
endif
