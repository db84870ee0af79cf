#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "mstore/model.hpp"

namespace mstore {

/// The metadata that lists what a pickle named and its tree has no record of.
inline constexpr std::string_view dropped_types_key = "mstore.dropped_types";

struct RecordUse {
  std::string type;
  std::uint64_t count = 0;
  /// The flat name of the first. Empty for a dropped type.
  std::optional<std::string> first;
};

/// Each type of record in a model's tree, in order of first use. It reads no tensor.
std::vector<RecordUse> list_records(const Model& model);

}  // namespace mstore
