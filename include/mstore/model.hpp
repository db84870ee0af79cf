#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "mstore/graph.hpp"
#include "mstore/reports.hpp"
#include "mstore/value.hpp"
#include "mstore/version.hpp"

namespace mstore {

enum class Mode : std::uint8_t {
  /// A shared, read-only mapping.
  readonly,
  /// A copy-on-write mapping, fresh for each open: writes reach neither the file nor any other open.
  private_,
  /// No mapping: each storage is read when first used, and an I/O fault is an error instead of a signal.
  copy,
};

struct OpenOptions {
  Mode mode = Mode::readonly;
  /// Hash the bytes first, and throw `CorruptError` if any differ from what was saved.
  bool verify = false;
};

/// Globs, as for `fnmatch`; `*` also matches `/`. None means everything.
using Globs = std::vector<std::string>;

/// What an import or a conversion takes of its source.
struct ImportOptions {
  /// Files or subfolders of a folder to leave out. A glob that matches nothing is a `NotFoundError`.
  Globs exclude;
  /// Only this part, as for `Model::tree`. If it is a subfolder's, it keeps that folder's files.
  std::string subtree;
  /// Set on top of the source's own.
  Dict metadata;
};

/// What is saved beside a tree.
struct Attachments {
  /// String keys, plain values.
  Dict metadata;
  /// By relative names, with `/` between folders.
  std::map<std::string, Bytes> files;
  std::optional<Graph> graph;
};

class Source;

/// An open model. It goes on showing the same bytes whatever happens to its path or its store.
///
/// Copies share one handle, whose descriptors close with the last copy. Look-ups in one handle give the
/// same memory; separate opens never do. Every call is thread-safe. A call that finds the description
/// damaged throws `CorruptError`.
class MSTORE_API Model {
 public:
  /// Names the content. For a foreign file, the first call reads every byte.
  std::string id() const;
  /// "mstore", "safetensors" and so on.
  std::string format() const;
  /// Empty for a file.
  const std::optional<Version>& version() const { return version_; }
  Dict metadata() const;
  std::vector<std::string> file_names() const;
  std::uint64_t file_size(std::string_view name) const;
  /// A copy of an attached file, checked against its hash.
  Bytes file(std::string_view name) const;
  /// Decoded at each call. It needs no custom operator to be registered.
  std::optional<Graph> graph() const;
  /// The metadata, the graph and a copy of every file, ready for another save.
  Attachments attachments() const;

  std::size_t size() const;
  /// The tensors' flat names, in the order of the tree.
  std::vector<std::string> names() const;
  bool contains(std::string_view name) const;
  /// Throws `NotFoundError`, or `ConflictError` if two paths give this name.
  TensorView get(std::string_view name) const;
  TensorView operator[](std::string_view name) const { return get(name); }
  /// The part of a tensor from `begin` up to `end` in its first dimension. From a remote, it fetches only the
  /// chunks that hold it.
  TensorView rows(std::string_view name, std::int64_t begin, std::int64_t end) const;
  /// The tree as it was saved, or the part of it whose flat names match. Unselected items of a list
  /// become None, so that names do not shift. Throws `NotFoundError` if nothing matches.
  ///
  /// With `subtree`, only what has that flat name, such as "state_dict", and `select` goes by the names
  /// within it. If nothing has that name, it gives the members whose keys go on from it with '/' or '.', less
  /// that prefix, as for "state_dict/encoder".
  Value tree(const Globs& select = {}, const std::string& subtree = "") const;

  /// These read no tensor bytes.
  TensorInfo info(std::string_view name) const;
  std::vector<TensorInfo> infos(const Globs& select = {}) const;
  Sizes sizes() const;
  /// Empty unless the tensor is contiguous and lies in one run of one file. Holds until the next gc.
  std::optional<FileRange> locate(std::string_view name) const;

  TensorStats stats(std::string_view name) const;
  /// Hashes the stored bytes; writes to views do not count. Foreign formats have no hashes, so for them
  /// it shows only that every byte can be read.
  VerifyReport verify(const Globs& select = {}) const;
  /// Brings the model into memory now, on all cores.
  void prefetch() const;
  /// Gives back the pages that can be read again. Written pages stay.
  void evict() const;

 private:
  friend struct ModelAccess;
  Model() = default;

  std::shared_ptr<Source> source_;
  std::optional<Version> version_;
};

/// Compares two models. With `sizes`, it reads the changed tensors to say how far each has moved.
MSTORE_API DiffReport diff(const Model& a, const Model& b, bool sizes = false);

}  // namespace mstore
