#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/digest.hpp"
#include "model/graph_tables.hpp"
#include "mstore/reports.hpp"
#include "tensor/layout.hpp"
#include "tree/tables.hpp"

namespace mstore {

inline constexpr std::uint64_t chunk_size = 2 << 20;

constexpr std::uint64_t chunk_count(std::uint64_t storage_size) {
  return divide_up(storage_size, chunk_size);
}
constexpr std::size_t chunk_length(std::uint64_t storage_size, std::uint64_t index) {
  return std::min(chunk_size, storage_size - index * chunk_size);
}

inline fb::Digest to_schema(const Digest& digest) {
  return {digest.low, digest.high};
}

/// A tensor record that has been checked against its storage.
struct TensorRecord {
  DType dtype;
  DimsView shape;
  DimsView strides;
  std::uint64_t offset;
  std::uint64_t nbytes;
  std::uint32_t storage;
  std::uint32_t first_entry;
  bool tied;
};

/// A model without its bytes: the tables of `schema/model.fbs`, in a mapped manifest or in memory.
/// The tables are not trusted; each accessor checks what it uses, so that opening costs nothing per tensor.
struct Description : TreeTables {
  std::span<const fb::Tensor> tensors;
  DimsView dims;
  std::span<const fb::Storage> storages;
  std::span<const fb::File> files;
  std::uint64_t chunks = 0;
  GraphTables graph;

  TensorRecord tensor(std::uint64_t index) const;
  const fb::Storage& storage(std::uint64_t index) const;
  std::string_view file_name(const fb::File& file) const;
  const fb::File& find_file(std::string_view wanted) const;
  /// Takes the index of an entry.
  TensorInfo info(std::uint32_t index) const;
  /// Every name's tensor, and the attached files.
  std::uint64_t logical_bytes() const;
  /// Names the tensors and attached files that lie in storages with a cause of damage.
  std::vector<Damage> name_damage(const std::map<std::uint32_t, std::string>& causes) const;
};

}  // namespace mstore
