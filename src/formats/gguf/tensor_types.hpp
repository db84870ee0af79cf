#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "mstore/dtype.hpp"

namespace mstore::gguf {

struct TensorType {
  std::uint32_t code;
  std::string_view name;
  /// Empty for a type that comes in blocks.
  std::optional<DType> dtype;
  std::int64_t block_elements = 1;
  std::int64_t block_bytes = 0;
};

/// Q8_1 is left out: ggml uses it only in memory, and its libraries disagree on the size of a block.
inline constexpr auto tensor_types = std::to_array<TensorType>({
    {0, "F32", DType::float32},    {1, "F16", DType::float16},   {2, "Q4_0", {}, 32, 18},
    {3, "Q4_1", {}, 32, 20},       {6, "Q5_0", {}, 32, 22},      {7, "Q5_1", {}, 32, 24},
    {8, "Q8_0", {}, 32, 34},       {10, "Q2_K", {}, 256, 84},    {11, "Q3_K", {}, 256, 110},
    {12, "Q4_K", {}, 256, 144},    {13, "Q5_K", {}, 256, 176},   {14, "Q6_K", {}, 256, 210},
    {15, "Q8_K", {}, 256, 292},    {16, "IQ2_XXS", {}, 256, 66}, {17, "IQ2_XS", {}, 256, 74},
    {18, "IQ3_XXS", {}, 256, 98},  {19, "IQ1_S", {}, 256, 50},   {20, "IQ4_NL", {}, 32, 18},
    {21, "IQ3_S", {}, 256, 110},   {22, "IQ2_S", {}, 256, 82},   {23, "IQ4_XS", {}, 256, 136},
    {24, "I8", DType::int8},       {25, "I16", DType::int16},    {26, "I32", DType::int32},
    {27, "I64", DType::int64},     {28, "F64", DType::float64},  {29, "IQ1_M", {}, 256, 56},
    {30, "BF16", DType::bfloat16}, {34, "TQ1_0", {}, 256, 54},   {35, "TQ2_0", {}, 256, 66},
    {39, "MXFP4", {}, 32, 17},     {40, "NVFP4", {}, 64, 36},    {41, "Q1_0", {}, 128, 18},
});

}  // namespace mstore::gguf
