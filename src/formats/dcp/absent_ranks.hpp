#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/io/input.hpp"

// Safetensors shards record neither the number of ranks nor the whole shapes. So a missing file leaves no gap
// if it held the ends of tensors, or the whole of them, and nothing can prove that a folder is complete.
namespace mstore::dcp {

/// The texts of the files beside the shards that tell what the model has. Each is empty if there is none.
struct Witnesses {
  static constexpr const char* config_name = "config.json";
  static constexpr const char* index_name = "model.safetensors.index.json";

  std::string config;
  std::string index;
};

/// Throws if the `tensors` joined from these files are known to be short. Otherwise it warns of the doubt.
void report_absent_ranks(const std::vector<std::string>& paths, const Dict& tensors,
                         const Witnesses& witnesses);

/// For what was read through an index. Unless it is told otherwise, the writer has all ranks write the same
/// files, and only the index's total shows it. Other writers' totals are too often wrong.
void require_indexed_size(const InputFile& index, const Contents& contents);

/// For a folder that has the files of the first so many.
void warn_of_uncounted_ranks(const std::string& folder, std::uint64_t ranks);

}  // namespace mstore::dcp
