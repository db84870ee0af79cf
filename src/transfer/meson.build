sources = files(
  'chunk_source.cpp',
  'copy.cpp',
  'delivery.cpp',
  'held_chunks.cpp',
  'host_cache.cpp',
  'numbering.cpp',
  'packing_list.cpp',
  'planned_ingest.cpp',
  'shipment.cpp',
  'transfer.cpp',
)
