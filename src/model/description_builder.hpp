#pragma once

#include <map>
#include <set>
#include <vector>

#include "model/description.hpp"
#include "model/storage_data.hpp"
#include "mstore/model.hpp"
#include "tree/encoder.hpp"

namespace mstore {

/// Describes a model from its values. Each call returns the storages that it added, in order; they point
/// into the values' memory.
class DescriptionBuilder {
 public:
  /// Checks and takes the attachments, whose files `finish` turns into the last storages.
  explicit DescriptionBuilder(const Attachments& attachments);

  /// Either this once, or `add_member` any number of times, which makes the root a dict.
  std::vector<StorageData> set_root(const Value& tree);
  /// A refusal leaves the builder as it was.
  std::vector<StorageData> add_member(const std::string& name, const Value& value);
  std::size_t member_count() const { return member_names_.size(); }
  std::vector<StorageData> finish();
  /// The two halves of `finish`. The second refuses nothing, and reads none of the values.
  std::vector<StorageData> add_files();
  void sort_names();

  /// Valid after `finish`, while the builder lives.
  Description description() const;

  /// Attaches a file whose bytes are stored already.
  void attach(const std::string& name, StorageData data);

 private:
  std::vector<StorageData> add_tensors(const std::vector<const TensorView*>& leaves);
  std::uint32_t add_dims(const Dims& shape, const Dims* strides);
  void add_storage(std::uint64_t size, std::uint32_t tensors);

  TreeEncoder encoder_;
  std::vector<fb::Node> metadata_;
  std::vector<std::uint32_t> sorted_;
  std::vector<fb::Tensor> tensors_;
  Dims dims_;
  std::vector<fb::Storage> storages_;
  std::vector<fb::File> files_;
  std::uint64_t chunks_ = 0;
  GraphEncoder graph_;

  std::map<std::string, Bytes> file_owners_;
  std::map<std::string, StorageData> file_data_;
  std::set<std::string> member_names_;
  std::map<Dims, std::uint32_t> known_dims_;
  Dims layout_;
};

}  // namespace mstore
