#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "model/arrangement.hpp"
#include "model/source.hpp"

namespace mstore {

/// A model's tree, with tensors that stand for its stored ones without mapping or reading them.
class CarriedTree {
 public:
  /// `base` must outlive it.
  explicit CarriedTree(Source& base);

  /// After an edit. A storage that has lost a tensor must be cut afresh, as a save would cut it, or it would
  /// leak the old bytes.
  void recut_partial_storages();

  Value tree;

 private:
  TensorView carry(std::uint32_t entry);
  void for_each_carried(const std::function<void(TensorView&, std::uint32_t tensor)>& visit);

  Source& base_;
  std::vector<std::shared_ptr<CarriedView>> readers_;
  std::vector<std::shared_ptr<const StorageData>> storages_;
  std::unordered_map<const ByteReader*, std::uint32_t> tensor_of_;
};

}  // namespace mstore
