#pragma once

#include <optional>

#include "formats/io/byte_cursor.hpp"
#include "mstore/value.hpp"

// GGUF's typed metadata as plain values. llama.cpp insists on each key's type, so the types travel beside
// the values: a name such as "uint32" or "string[]", or a list of those for an array of arrays.
namespace mstore::gguf {

inline constexpr std::string_view types_key = "mstore.gguf_types";
inline constexpr std::string_view alignment_key = "general.alignment";

/// The keys that describe one part of a split model, and not the model.
bool is_split_key(std::string_view key);

struct TypedMetadata {
  Dict values;
  Dict types;
};

TypedMetadata read_metadata(ByteCursor& cursor, std::uint64_t count);

/// A value's type code and bytes: in `recorded` if that still holds it, else in the type that suits it.
/// Empty if GGUF has no such value.
std::optional<std::string> encode_value(const Value& value, const Value* recorded);

void append_string(std::string& out, std::string_view text);

/// Of the tensors' data. Empty unless it is a power of two, up to 1 GiB.
std::optional<std::uint32_t> alignment_in(const Dict& metadata);

}  // namespace mstore::gguf
