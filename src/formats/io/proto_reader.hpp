#pragma once

#include <cstdint>
#include <protozero/pbf_reader.hpp>

#include "formats/io/stretch.hpp"

namespace mstore {

/// Walks a protobuf message without reading the fields that have a length. It throws protozero's exceptions,
/// and like protozero it leaves checking the wire type to its caller.
class ProtoReader {
 public:
  using Wire = protozero::pbf_wire_type;

  ProtoReader() = default;
  explicit ProtoReader(Stretch message) : rest_(message) {}

  /// Moves to the next field's value. False at the end.
  bool next() {
    if (rest_.empty()) return false;
    const std::string_view start = rest_.head(protozero::max_varint_length);
    protozero::pbf_reader key(start.data(), start.size());
    key.next();
    tag_ = key.tag();
    wire_type_ = key.wire_type();
    take(start.size() - key.length());
    return true;
  }
  /// Skips the fields of other tags.
  bool next(std::uint32_t wanted) {
    for (; next(); skip()) {
      if (tag_ == wanted) return true;
    }
    return false;
  }

  std::uint32_t tag() const { return tag_; }
  Wire wire_type() const { return wire_type_; }
  Stretch rest() const { return rest_; }

  std::uint64_t varint() {
    const std::string_view start = rest_.head(protozero::max_varint_length);
    const char* at = start.data();
    const std::uint64_t number = protozero::decode_varint(&at, at + start.size());
    take(static_cast<std::uint64_t>(at - start.data()));
    return number;
  }
  /// The encoded value, less any length.
  Stretch value() {
    switch (wire_type_) {
      case Wire::length_delimited: return take(static_cast<std::uint32_t>(varint()));
      case Wire::fixed32: return take(4);
      case Wire::fixed64: return take(8);
      default: break;
    }
    const Stretch before = rest_;
    varint();
    return before.substr(0, before.size() - rest_.size());
  }
  void skip() { value(); }

 private:
  Stretch take(std::uint64_t length) {
    if (length > rest_.size()) throw protozero::end_of_buffer_exception();
    const Stretch part = rest_.substr(0, length);
    rest_ = rest_.substr(length);
    return part;
  }

  Stretch rest_;
  std::uint32_t tag_ = 0;
  Wire wire_type_ = Wire::unknown;
};

/// Calls `visit` with each number of a packed field.
template <typename Visit>
void for_each_varint(Stretch packed, const Visit& visit) {
  std::string scratch;
  const std::string_view bytes = packed.read_once(scratch);
  const char* end = bytes.data() + bytes.size();
  for (const char* at = bytes.data(); at != end;) visit(protozero::decode_varint(&at, end));
}

}  // namespace mstore
