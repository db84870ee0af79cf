#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/io/input.hpp"

/// What torch.distributed.checkpoint writes: a pickle of metadata, and each rank's pieces in files beside it.
namespace mstore::dcp {

/// By its metadata.
bool recognise(Stretch bytes);
/// Gives whole tensors. The metadata of one rank brings that of the others, and its own copies of a value
/// win.
Contents read(const InputFile& input, Inputs& inputs);

/// ".metadata", or a rank's "__0.metadata".
bool is_metadata_name(std::string_view path);
/// A file of pieces, such as "__0_0.distcp".
bool is_part_name(std::string_view path);
/// The rank of "__0.metadata".
std::optional<std::uint64_t> rank_of_metadata(std::string_view path);

/// What to say of a file of pieces that is named by itself.
inline constexpr std::string_view lone_part_advice =
    "it is one rank's part of a torch.distributed.checkpoint; name the folder that holds it and its "
    ".metadata";

/// For a folder of pieces with no metadata, which `part` is one of.
[[noreturn]] void refuse_unfinished(const std::string& part);

}  // namespace mstore::dcp
