#pragma once

#include <span>
#include <vector>

#include "model/description_format.hpp"
#include "remote/object.hpp"
#include "remote_generated.h"

// Between the structs of schema/remote.fbs and their twins in this folder, which have the same bytes.
namespace mstore::remote {

template <typename Table>
const Table& table_of(const Object& object) {
  return verified_root<Table>(object.table(), object.origin());
}

template <typename T, typename Element>
std::vector<T> copy_of(const flatbuffers::Vector<Element>* vector, const Object& object) {
  const std::span<const T> items = span_of<T>(vector, object.origin());
  return {items.begin(), items.end()};
}

template <typename Struct, typename T>
auto write_structs(flatbuffers::FlatBufferBuilder& out, const std::vector<T>& items) {
  static_assert(sizeof(Struct) == sizeof(T));
  return write_vector(out, std::span(reinterpret_cast<const Struct*>(items.data()), items.size()));
}

}  // namespace mstore::remote
