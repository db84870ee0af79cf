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
#include "model/layout.hpp"
#include "model_generated.h"
#include "mstore/reports.hpp"

namespace mstore {

inline constexpr std::uint64_t chunk_size = 2 << 20;

constexpr std::uint64_t chunk_count(std::uint64_t storage_size) {
  return divide_up(storage_size, chunk_size);
}
constexpr std::size_t chunk_length(std::uint64_t storage_size, std::uint64_t index) {
  return std::min(chunk_size, storage_size - index * chunk_size);
}

inline Digest from_schema(const fb::Digest& digest) {
  return {digest.low(), digest.high()};
}
inline fb::Digest to_schema(const Digest& digest) {
  return {digest.low, digest.high};
}

std::uint8_t traits_bits(TensorTraits traits);
TensorTraits traits_from(std::uint8_t bits);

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
struct Description {
  std::span<const fb::Node> tree;
  std::span<const fb::Node> metadata;
  std::span<const fb::Entry> entries;
  std::span<const std::uint32_t> sorted;
  std::span<const fb::Tensor> tensors;
  DimsView dims;
  std::span<const fb::Storage> storages;
  std::span<const fb::File> files;
  std::string_view text;
  std::uint64_t chunks = 0;
  /// A path, for messages.
  std::string origin;
  GraphTables graph;
  /// What the user opened, where that is not `origin`: a version's ref.
  std::string title;

  /// The model as a message names it.
  std::string subject() const;
  [[noreturn]] void damaged(const std::string& cause) const;

  std::string_view text_at(std::uint64_t offset, std::uint64_t length) const;
  const fb::Entry& entry(std::uint64_t index) const;
  /// `name` and `info` take the index of an entry.
  std::string_view name(std::uint64_t index) const;
  TensorRecord tensor(std::uint64_t index) const;
  const fb::Storage& storage(std::uint64_t index) const;
  DType dtype(std::uint64_t code) const;
  std::string_view file_name(const fb::File& file) const;

  bool contains(std::string_view wanted) const;
  /// The entry with this name. Throws if there is none, or several.
  std::uint32_t find(std::string_view wanted) const;
  const fb::File& find_file(std::string_view wanted) const;
  std::vector<std::string> names() const;
  TensorInfo info(std::uint32_t index) const;
  /// Every name's tensor, and the attached files.
  std::uint64_t logical_bytes() const;
  /// Names the tensors and attached files that lie in storages with a cause of damage.
  std::vector<Damage> name_damage(const std::map<std::uint32_t, std::string>& causes) const;
};

}  // namespace mstore
