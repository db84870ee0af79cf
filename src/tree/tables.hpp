#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model_generated.h"
#include "mstore/tensor.hpp"

namespace mstore {

std::uint8_t traits_bits(TensorTraits traits);
TensorTraits traits_from(std::uint8_t bits);

/// An encoded tree with its metadata and flat names. The tables are not trusted; each accessor checks what it
/// uses.
struct TreeTables {
  std::span<const fb::Node> tree;
  std::span<const fb::Node> metadata;
  std::span<const fb::Entry> entries;
  std::span<const std::uint32_t> sorted;
  std::string_view text;
  /// A path, for messages.
  std::string origin;
  /// What the user opened, where that is not `origin`: a version's ref.
  std::string title;

  /// The model as a message names it.
  std::string subject() const;
  [[noreturn]] void damaged(const std::string& cause) const;

  std::string_view text_at(std::uint64_t offset, std::uint64_t length) const;
  const fb::Entry& entry(std::uint64_t index) const;
  /// Takes the index of an entry.
  std::string_view name(std::uint64_t index) const;
  DType dtype(std::uint64_t code) const;

  bool contains(std::string_view wanted) const;
  /// The entry with this name. Throws if there is none, or several.
  std::uint32_t find(std::string_view wanted) const;
  std::vector<std::string> names() const;
};

}  // namespace mstore
