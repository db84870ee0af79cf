#pragma once

#include <cstddef>
#include <cstdint>

/// Writers refuse anything past these limits, so a reader never meets a file that it must refuse.
namespace mstore::limits {

inline constexpr std::size_t rank = 64;
inline constexpr std::size_t tree_depth = 200;
inline constexpr std::size_t tensors = std::size_t{1} << 22;
/// Containers and leaves of every kind, in one model.
inline constexpr std::size_t tree_nodes = std::size_t{1} << 24;
/// A key, a tensor's flat name or an attached file's name, in UTF-8 bytes.
inline constexpr std::size_t name_bytes = 65535;
/// A model's name in a store, or a tag.
inline constexpr std::size_t ref_bytes = 1024;
/// Keys, flat names, strings and byte strings together. Tensors and attached files do not count.
inline constexpr std::size_t text_bytes = std::size_t{1} << 30;
/// One tensor's logical size, and one storage's.
inline constexpr std::uint64_t tensor_bytes = std::uint64_t{1} << 46;
/// Those of subgraphs included.
inline constexpr std::size_t graph_nodes = std::size_t{1} << 22;
inline constexpr std::size_t subgraph_depth = 32;

}  // namespace mstore::limits
