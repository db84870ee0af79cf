sources = files(
  'address.cpp',
  'choice.cpp',
  'download.cpp',
  'hub.cpp',
  'listing.cpp',
  'local_cache.cpp',
  'service.cpp',
  'settings.cpp',
)
