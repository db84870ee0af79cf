sources = files(
  'call.cpp',
  'curl.cpp',
  'dates.cpp',
  'http.cpp',
  'retry.cpp',
  'url.cpp',
)
