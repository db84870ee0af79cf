sources = files(
  'call.cpp',
  'curl.cpp',
  'http.cpp',
  'retry.cpp',
  'url.cpp',
)
