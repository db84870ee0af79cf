#pragma once

#include <string>
#include <variant>

#include "formats/io/input.hpp"

namespace mstore {

/// A folder's file that is not weights. A small one is read at once; a large one is mapped, or read on use.
class AttachedFile {
 public:
  /// `descriptors` counts those that a model's attached files keep open.
  AttachedFile(const std::string& path, Reading reading, std::size_t& descriptors);

  std::uint64_t size() const;
  void add_to(Contents& contents, const std::string& name) const;

 private:
  std::variant<Bytes, StorageData> bytes_;
};

}  // namespace mstore
