#include "formats/dcp/rank_shards.hpp"

#include <algorithm>
#include <charconv>
#include <map>

#include "base/report.hpp"
#include "formats/dcp/part_files.hpp"
#include "formats/io/json.hpp"
#include "formats/io/refusal.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/zip/archive.hpp"
#include "mstore/limits.hpp"
#include "tensor/layout.hpp"
#include "tree/names.hpp"

namespace mstore::dcp {
namespace {

/// By name. Empty if the file does not give them.
std::optional<std::map<std::string, Dims>> saved_offsets(const Dict& metadata, const std::string& path) {
  const Value* text = metadata.find(sharding_key);
  if (text == nullptr || text->get_if<std::string>() == nullptr) return {};
  const Value sharding = parse_json(text->as<std::string>(), path);
  std::map<std::string, Dims> all;
  try {
    for (const Member& member : sharding.as<Dict>().members) {
      Dims& offsets = all[key_text(member.key)];
      for (const Value& offset : member.value["saved_offsets"].as<List>().items)
        offsets.push_back(offset.as<std::int64_t>());
    }
  } catch (const Error& cause) {
    throw FormatError(
        cat("cannot read ", quote(path), ": its ", sharding_key, " is malformed: ", cause.what()));
  }
  return all;
}

Dims extent_of(const std::string& name, const std::vector<Piece>& pieces) {
  Dims shape(pieces[0].offsets.size());
  for (const Piece& piece : pieces) {
    if (piece.value.get_if<TensorView>() == nullptr)
      throw Unholdable("the tensor ", quote(name), " has a dtype that mstore does not know");
    const Dims sizes = torch_shape(piece.value.as<TensorView>());
    if (piece.offsets.size() != shape.size() || sizes.size() != shape.size())
      throw Malformed("the pieces of ", quote(name), " differ in their number of dimensions");
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (static_cast<std::uint64_t>(piece.offsets[axis]) > limits::tensor_bytes)
        throw Malformed("a piece of ", quote(name), " has the offsets ", shape_text(piece.offsets));
      shape[axis] = std::max(shape[axis], piece.offsets[axis] + sizes[axis]);
    }
  }
  return shape;
}

}  // namespace

std::optional<RankShardName> RankShardName::of(std::string_view path) {
  std::string_view rest = path.substr(path.rfind('/') + 1);
  const auto take = [&](std::string_view word, std::uint64_t& number) {
    if (!rest.starts_with(word)) return false;
    const auto [end, error] = std::from_chars(rest.data() + word.size(), rest.data() + rest.size(), number);
    rest.remove_prefix(static_cast<std::size_t>(end - rest.data()));
    return error == std::errc();
  };
  RankShardName name;
  const bool matches = take("shard-", name.rank) && take("-model-", name.file) && take("-of-", name.files);
  return matches && rest == ".safetensors" && name.files > 0 ? std::optional(name) : std::nullopt;
}

std::uint64_t pass_nameless_values(const InputFile& input) {
  const Stretch bytes = input.bytes();
  if (!input.path().ends_with(".safetensors") || zip::ends_as_archive(bytes)) return 0;
  std::uint64_t start = 0;
  std::uint64_t count = 0;
  for (; zip::recognise(bytes.substr(start)); ++count) {
    const std::optional<std::uint64_t> length = zip::first_archive_length(bytes.substr(start));
    if (!length) return 0;
    start += *length;
  }
  if (count == 0 || !safetensors::recognise(bytes.substr(start))) return 0;
  report_warning(cat(quote(input.path()),
                     " starts with values that are not tensors, whose names torch did not ",
                     "record; left out: ", count));
  return start;
}

RankShard read_pieces(const InputFile& input, std::uint64_t start) {
  if (!safetensors::recognise(input.bytes().substr(start)))
    input.fail("it is not safetensors, as a rank's shard is; copy it again");
  Contents contents = safetensors::read_from(input, start);
  RankShard shard{{}, std::move(contents.attachments.metadata)};
  auto offsets = saved_offsets(shard.metadata, input.path());
  for (Member& member : contents.tree.as<Dict>().members) {
    std::string name = key_text(member.key);
    if (!offsets || !offsets->contains(name))
      input.fail(cat("it has no ", sharding_key, " to say where its piece of ", quote(name), " lies"));
    Piece piece{std::move(offsets->at(name)), std::move(member.value)};
    shard.pieces.emplace_back(std::move(name), std::move(piece));
  }
  std::erase_if(shard.metadata.members, [](const Member& member) {
    return member.key == Key(sharding_key) || member.key == Key("DCP_VERSION");
  });
  return shard;
}

Contents read_rank_shards(const std::vector<std::string>& paths, const Witnesses& witnesses, Inputs& inputs) {
  Contents whole{"safetensors", Dict(), {}};
  // By name, since which rank wrote a tensor is chance.
  std::map<std::string, std::vector<Piece>> pieces;
  for (const std::string& path : paths) {
    const InputFile& input = open_part(path, inputs);
    RankShard shard = read_pieces(input, pass_nameless_values(input));
    for (auto& [name, piece] : shard.pieces) pieces[name].push_back(std::move(piece));
    if (&path == paths.data()) whole.attachments.metadata = std::move(shard.metadata);
    input.forget_what_was_read();
  }
  const std::string folder = os::parent_of(paths[0]);
  Joiner joiner(inputs);
  naming_file(folder, [&] {
    for (auto& [name, list] : pieces) {
      const Dims shape = extent_of(name, list);
      whole.tree.as<Dict>().append(name, joiner.join(name, shape, std::move(list)));
    }
  });
  joiner.report(paths[0], "the lowest rank's are read");
  report_absent_ranks(paths, whole.tree.as<Dict>(), witnesses);
  return whole;
}

void name_lone_shard(const std::string& path, const Contents& contents) {
  bool is_partial = RankShardName::of(path) && contents.attachments.metadata.find(sharding_key) != nullptr;
  try {
    if (const auto offsets = is_partial ? std::nullopt : saved_offsets(contents.attachments.metadata, path)) {
      for (const auto& [name, place] : *offsets)
        is_partial |= std::ranges::any_of(place, [](std::int64_t offset) { return offset != 0; });
    }
  } catch (const FormatError&) {
    // Any file may have any text under that key.
    return;
  }
  if (!is_partial) return;
  report_warning(
      cat(quote(path), " is one rank's shard of a torch.distributed.checkpoint, and is read alone, so ",
          "its tensors may be pieces; for whole ones, name a folder that has every rank's shards"));
}

}  // namespace mstore::dcp
