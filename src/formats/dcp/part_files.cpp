#include "formats/dcp/part_files.hpp"

#include <charconv>

#include "base/text.hpp"
#include "formats/dcp/dcp.hpp"

namespace mstore::dcp {

const InputFile& open_part(const std::string& path, Inputs& inputs) {
  constexpr std::size_t most_open = 128;
  constexpr std::size_t most_files = 20000;
  if (inputs.files().size() >= most_files) {
    throw UnsupportedError(cat("cannot read ", quote(path), ": its checkpoint passes the limit of ",
                               most_files, " files; merge it with torch's dcp_to_torch_save"));
  }
  std::optional<os::File> file = os::File::open_if_present(path);
  if (!file) {
    throw FormatError(cat("the checkpoint in ", quote(os::parent_of(path)), " lacks ",
                          quote(path.substr(path.rfind('/') + 1)),
                          "; copy the files of every rank into that folder"));
  }
  return inputs.add(std::move(*file), inputs.files().size() < most_open ? Holding::open : Holding::by_name);
}

std::optional<std::uint64_t> rank_of_metadata(std::string_view path) {
  const std::string_view name = path.substr(path.rfind('/') + 1);
  std::uint64_t rank = 0;
  if (name.starts_with("__")) std::from_chars(name.data() + 2, name.data() + name.size(), rank);
  return name == cat("__", rank, ".metadata") ? std::optional(rank) : std::nullopt;
}

bool is_metadata_name(std::string_view path) {
  return path.substr(path.rfind('/') + 1) == ".metadata" || rank_of_metadata(path);
}

bool is_part_name(std::string_view path) {
  return path.ends_with(".distcp");
}

void refuse_unfinished(const std::string& part) {
  throw FormatError(cat(quote(part),
                        " is part of a torch.distributed.checkpoint, and no .metadata is with it; ",
                        "either the save did not finish, or that hidden file was not copied or selected"));
}

}  // namespace mstore::dcp
