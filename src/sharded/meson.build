sources = files(
  'box.cpp',
  'box_reader.cpp',
  'link.cpp',
  'offer.cpp',
  'orders.cpp',
  'outline.cpp',
  'remote_target.cpp',
  'rounds.cpp',
  'save.cpp',
  'shares.cpp',
  'store_target.cpp',
  'survey.cpp',
)
