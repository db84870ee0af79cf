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
  ModelHandle(Model opened, std::string path, OpenOptions options)
      : model(std::move(opened)), path_(std::move(path)), options_(options) {}
  Model model;
#endif

  /// The absolute path of its file or its store.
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
  Tree* tree(const Value& select) const;
  Value info(const std::string& name) const;
  Value locate(const std::string& name) const;
  Value stats(const std::string& name) const;
  Value sizes() const;
  Value verify(const Value& select) const;
  Value diff(const ModelHandle& other, bool sizes) const;
  void prefetch() const;
  void evict() const;

 private:
  ModelHandle();
  std::string path_;
  OpenOptions options_;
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

/// `options` are dicts with the keyword arguments of the Python API; a missing or None one has its default,
/// and one that the call does not know is refused.
class StoreHandle {
 public:
  StoreHandle();
  explicit StoreHandle(const Path& path);

  Value path() const;
  Value save(const std::string& name, const Value& tree, const Value& metadata, const Value& options) const;
  WriterHandle* writer(const std::string& name, const Value& metadata, const Value& options) const;
  Value derive(const std::string& base, const Value& tensors, const Value& metadata,
               const Value& options) const;
  Value import_model(const Path& source, const std::string& name, const Value& options) const;
  ModelHandle* open(const std::string& ref, const Value& options) const;
  Tree* load(const std::string& ref, const Value& options) const;
  Value export_model(const std::string& ref, const Path& destination, const Value& options) const;
  Value names() const;
  Value resolve(const std::string& ref) const;
  Value log(const std::string& name) const;
  Value metadata(const Value& version) const;
  Value tag(const std::string& ref, const std::string& tag) const;
  void untag(const std::string& name, const std::string& tag) const;
  Value remove(const std::string& ref, bool all) const;
  Value prune(const std::string& name, const Value& keep) const;
  Value gc(const Value& options) const;
  Value verify(const Value& ref) const;
  Value diff(const std::string& a, const std::string& b, bool sizes) const;
  Value usage() const;
  Value copy(const Value& refs, const StoreHandle& destination) const;

 private:
  Store store_;
};

std::string library_version();
/// Each dtype's name and bits, by code.
Value dtype_table();
/// Empty if that format has no such dtype.
std::string safetensors_dtype(const std::string& name);

std::string save_file(const Value& tree, const Path& path, const Value& metadata, const Value& options);
ModelHandle* open_file(const Path& path, const Value& options);
ModelHandle* reopen(const Value& reference);
Tree* load_file(const Path& path, const Value& options);
Value convert(const Path& source, const Path& destination, const Value& options);
Value convert_quantized(const Path& source, const Path& destination, const Value& options);
Tree* to_float(const Value& tensor);

}  // namespace facade
}  // namespace mstore
