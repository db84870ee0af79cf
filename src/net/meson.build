sources = files(
  'call.cpp',
)
