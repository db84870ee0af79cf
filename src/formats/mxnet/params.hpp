#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "formats/io/input.hpp"
#include "formats/io/output.hpp"

// The list of arrays that MXNet 1.x saves.
namespace mstore::mxnet {

inline constexpr std::uint64_t list_magic = 0x112;
inline constexpr std::uint32_t record_v1 = 0xF993FAC8;
inline constexpr std::uint32_t record_v2 = 0xF993FAC9;
/// NumPy's shape rules, in which rank 0 is a scalar.
inline constexpr std::uint32_t record_v3 = 0xF993FACA;

/// The metadata that notes V3 records, since MXNet loads only the layout of the mode that it is in.
inline const std::string& numpy_shapes_key = *new std::string("mxnet.np_shape");

/// By MXNet's code.
inline constexpr std::array dtype_codes = {DType::float32, DType::float64, DType::float16, DType::uint8,
                                           DType::int32,   DType::int8,    DType::int64,   DType::boolean,
                                           DType::int16,   DType::uint16,  DType::uint32,  DType::uint64,
                                           DType::bfloat16};

Contents read_params(const InputFile& input);

/// A tensor, a sparse composite, or None for a placeholder.
struct Array {
  std::string name;
  Value value;
};

struct ArrayList {
  std::vector<Array> arrays;
  bool named = true;
  bool numpy_shapes = false;
};

void write_params(const ArrayList& list, OutputFile& out);

}  // namespace mstore::mxnet
