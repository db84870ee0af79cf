sources = files(
  'delivery.cpp',
  'rearrange.cpp',
  'rowwise.cpp',
  'shipment.cpp',
  'wire_manifest.cpp',
)
