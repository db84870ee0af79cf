#pragma once

#include <flatbuffers/flatbuffers.h>

#include <span>
#include <string>

#include "model/description.hpp"

// A description inside a FlatBuffer, as manifests and catalogs hold it.
namespace mstore {

[[noreturn]] void throw_damaged(const std::string& path, const std::string& cause);

/// `bytes` must be aligned to 8. `origin` names them in a `CorruptError`.
template <typename Root>
const Root& verified_root(std::span<const std::byte> bytes, const std::string& origin) {
  const auto* data = reinterpret_cast<const std::uint8_t*>(bytes.data());
  if (bytes.size() >= FLATBUFFERS_MAX_BUFFER_SIZE ||
      !flatbuffers::Verifier(data, bytes.size(), 64, UINT32_MAX).VerifyBuffer<Root>(nullptr)) {
    throw_damaged(origin, "its table is malformed");
  }
  return *flatbuffers::GetRoot<Root>(data);
}

/// A vector of structs or numbers, as an array of `T`.
template <typename T, typename Element>
std::span<const T> span_of(const flatbuffers::Vector<Element>* vector, const std::string& origin) {
  static_assert(sizeof(T) == sizeof(std::remove_pointer_t<Element>));
  if (vector == nullptr || vector->size() == 0) return {};
  if (reinterpret_cast<std::uintptr_t>(vector->Data()) % alignof(T) != 0)
    throw_damaged(origin, "its table is misaligned");
  return {reinterpret_cast<const T*>(vector->Data()), vector->size()};
}

/// An empty vector is left out.
template <typename T>
auto write_vector(flatbuffers::FlatBufferBuilder& out, std::span<const T> items) {
  if constexpr (std::is_same_v<T, Digest>) {
    return write_vector(out, std::span(reinterpret_cast<const fb::Digest*>(items.data()), items.size()));
  } else if constexpr (std::is_arithmetic_v<T>) {
    return items.empty() ? 0 : out.CreateVector(items.data(), items.size());
  } else {
    return items.empty() ? 0 : out.CreateVectorOfStructs(items.data(), items.size());
  }
}

inline auto write_vector(flatbuffers::FlatBufferBuilder& out, std::string_view bytes) {
  return write_vector(out, std::span(reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()));
}

inline std::span<const std::byte> finished_bytes(const flatbuffers::FlatBufferBuilder& builder) {
  return std::as_bytes(std::span(builder.GetBufferPointer(), builder.GetSize()));
}

/// It points into `model`.
Description read_description(const fb::Model& model, std::uint64_t chunks, const std::string& origin);

/// With room for `description` and `more` bytes. Throws if that would pass what a FlatBuffer holds.
flatbuffers::FlatBufferBuilder builder_for(const Description& description, std::uint64_t more);
flatbuffers::Offset<fb::Model> write_description(flatbuffers::FlatBufferBuilder& out,
                                                 const Description& description);

}  // namespace mstore
