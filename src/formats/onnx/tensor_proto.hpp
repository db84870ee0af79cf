#pragma once

#include <map>
#include <optional>

#include "formats/onnx/message.hpp"

namespace mstore::onnx {

namespace tensor_field {
inline constexpr std::uint32_t dims = 1, data_type = 2, segment = 3, float_data = 4, int32_data = 5,
                               int64_data = 7, name = 8, raw_data = 9, double_data = 10, uint64_data = 11,
                               external_data = 13, data_location = 14;
}

/// How a tensor appears in the tree. A type that mstore lacks, such as int4, is a vector of its packed bytes.
struct HeldAs {
  DType dtype;
  Dims shape;
  std::uint64_t nbytes;
};

struct TensorProto {
  explicit TensorProto(Stretch message);

  /// Empty for strings, segments and unknown types, which stay in the skeleton.
  std::optional<HeldAs> held_as() const;
  /// The bytes that raw_data would hold, from the lists of numbers that can stand in for it.
  std::string decode_numbers() const;

  std::string name;
  Dims dims;
  std::uint64_t data_type = 0;
  bool segmented = false;
  bool external = false;
  std::map<std::string, std::string> external_data;
  std::optional<Stretch> raw_data;
  Stretch whole;
  /// Every field but those that hold or locate the data.
  Message description;
};

std::optional<std::uint64_t> data_type_of(DType dtype);

/// Marks a tensor as lying in the file `location`.
void add_external_location(Message& tensor, std::string_view location);

}  // namespace mstore::onnx
