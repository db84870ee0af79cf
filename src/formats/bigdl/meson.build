sources = files(
  'format.cpp',
  'layers.cpp',
  'messages.cpp',
  'tensors.cpp',
  'weight_file.cpp',
)
