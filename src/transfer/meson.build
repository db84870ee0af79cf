sources = files(
  'delivery.cpp',
  'host_cache.cpp',
  'shipment.cpp',
  'wire_manifest.cpp',
)
