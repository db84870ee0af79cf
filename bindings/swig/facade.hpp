#pragma once

// What Python and Perl see of the library. Trees, options and reports all cross as `Value`, so a language
// needs only a conversion each way.

#ifndef SWIG
#include <memory>
#include <string>

#include "mstore/mstore.hpp"
#endif

namespace mstore {
namespace facade {

#ifndef SWIG
/// Bytes in the file system's encoding, where a `std::string` is UTF-8 text.
struct Path {
  std::string bytes;
};

/// As bytes.
Value plain_paths(const std::vector<std::filesystem::path>& paths);
#endif

/// A value that may hold tensors, until the language says what to make of them.
class Tree {
#ifndef SWIG
 public:
  Value value;
#endif
};

class ModelHandle {
 public:
#ifndef SWIG
  ModelHandle(Model opened, std::string path, OpenOptions options, bool in_remote = false)
      : model(std::move(opened)), path_(std::move(path)), options_(options), in_remote_(in_remote) {}
  /// Whether getting a tensor takes a mapping at most, and no reading or decoding.
  bool only_maps() const;
  Model model;
#endif

  /// The absolute path of its file, store or cache, or the location of its remote.
  Value path() const;
  /// Plain values from which `reopen` gives the same bytes, in any process.
  Value reference() const;
  std::string id() const;
  std::string format() const;
  Value version() const;
  Value metadata() const;
  Value file_names() const;
  Value file(const std::string& name) const;
  Value count() const;
  Value names() const;
  Value contains(const std::string& name) const;
  Tree* get(const std::string& name) const;
  /// In memory of its own, at each call.
  Tree* get_copy(const std::string& name) const;
  Tree* rows(const std::string& name, const Value& begin, const Value& end) const;
  Tree* tree(const Value& select, const Value& subtree) const;
  Value info(const std::string& name) const;
  Value locate(const std::string& name) const;
  Value stats(const std::string& name) const;
  Value sizes() const;
  Value verify(const Value& select) const;
  Value diff(const ModelHandle& other, bool sizes) const;
  void prefetch() const;
  /// For whoever is about to read every tensor: a remote then sends them in one batch. Others map as usual.
  void will_read_all() const;
  void evict() const;

 private:
  ModelHandle();
  std::string path_;
  OpenOptions options_;
  bool in_remote_;
};

class WriterHandle {
 public:
#ifndef SWIG
  explicit WriterHandle(Writer opened) : writer_(std::move(opened)) {}
#endif

  void add(const std::string& name, const Value& member);
  Value commit();
  void abort();

 private:
  WriterHandle();
  Writer writer_;
};

std::string library_version();
/// Each dtype's name and bits, by code.
Value dtype_table();
/// Empty if that format has no such dtype.
std::string safetensors_dtype(const std::string& name);

std::string save_file(const Value& tree, const Path& path, const Value& metadata, const Value& options);
Value encode_safetensors(const Value& tree, const Value& metadata);
Tree* decode_safetensors(const Value& bytes);
/// Even an empty dict counts.
Value safetensors_has_metadata(const Path& path);
ModelHandle* open_file(const Path& path, const Value& options);
Tree* load_file(const Path& path, const Value& options);
Value convert(const Path& source, const Path& destination, const Value& options);
Value convert_quantized(const Path& source, const Path& destination, const Value& options);
Tree* to_float(const Value& tensor);

}  // namespace facade
}  // namespace mstore
