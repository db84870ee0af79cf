sources = files(
  'delivery.cpp',
  'shipment.cpp',
  'wire_manifest.cpp',
)
