sources = files('folder_layout.cpp', 'folder_reader.cpp', 'folder_writer.cpp', 'foreign_source.cpp',
                'gguf/metadata.cpp', 'gguf/reader.cpp', 'gguf/writer.cpp', 'impostors.cpp', 'input.cpp',
                'json.cpp', 'numpy/array_header.cpp', 'numpy/reader.cpp', 'numpy/writer.cpp',
                'onnx/message.cpp', 'onnx/reader.cpp', 'onnx/tensor_proto.cpp', 'onnx/writer.cpp',
                'output.cpp', 'registry.cpp', 'safetensors.cpp', 'shard_index.cpp', 'torch/pickle.cpp',
                'torch/reader.cpp', 'torch/rebuild.cpp', 'torch/storage.cpp', 'weight_files.cpp', 'zip.cpp',
                'zip_crc.cpp', 'zip_inflater.cpp', 'zip_input.cpp', )
