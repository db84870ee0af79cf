#include "formats/shard_index.hpp"

#include <filesystem>
#include <map>
#include <unordered_map>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/json.hpp"
#include "formats/registry.hpp"
#include "model/names.hpp"

namespace mstore {
namespace {

using Shard = std::unordered_map<std::string, Value>;

Shard load_shard(const InputFile& index, const std::string& name, Inputs& inputs, Contents& whole) {
  std::optional<os::File> file = os::File::open_if_present(cat(os::parent_of(index.path()), "/", name));
  if (!file) index.fail(cat("its shard ", quote(name), " is missing; download it into the same folder"));
  const InputFile& input = inputs.add(std::move(*file));
  Contents part = read_shard(input, inputs);
  if (part.tree.get_if<Dict>() == nullptr) input.fail("a shard must hold a dict of tensors");
  whole.format = part.format;
  for (Member& member : part.attachments.metadata.members) {
    const Value* earlier = whole.attachments.metadata.find(member.key);
    if (earlier == nullptr) {
      whole.attachments.metadata.members.push_back(std::move(member));
    } else if (*earlier != member.value) {
      report_warning(
          cat("the shards disagree on the metadata ", quote(key_text(member.key)), "; the first is kept"));
    }
  }
  Shard shard;
  for (Member& member : part.tree.as<Dict>().members)
    shard.emplace(key_text(member.key), std::move(member.value));
  return shard;
}

}  // namespace

bool looks_like_json(std::string_view bytes) {
  // Byte order marks and UTF-16 pass, for the parser to accept or to name.
  using namespace std::string_view_literals;
  const std::size_t first = bytes.substr(0, 4096).find_first_not_of(" \t\r\n\xef\xbb\xbf\xff\xfe\0"sv);
  return first != std::string_view::npos && bytes[first] == '{';
}

ShardIndex::ShardIndex(std::string_view text, const std::string& origin)
    : document(parse_json(text, origin)) {
  const Value* map = document.get_if<Dict>() != nullptr ? document.as<Dict>().find("weight_map") : nullptr;
  if (map == nullptr || map->get_if<Dict>() == nullptr || map->as<Dict>().members.empty()) {
    throw FormatError(
        cat(quote(origin),
            " is JSON, but not a shard index: it has no weight_map; name the weights or their folder"));
  }
  for (const Member& member : map->as<Dict>().members) {
    const auto* written = member.value.get_if<std::string>();
    const std::string shard =
        written != nullptr ? std::filesystem::path(*written).lexically_normal().string() : "";
    if (!is_safe_relative_path(shard)) {
      throw FormatError(cat(quote(origin), " puts ", quote(key_text(member.key)), " in ",
                            printable(to_json(member.value)), ", which is not a file within its folder"));
    }
    weight_map.emplace_back(key_text(member.key), shard);
  }
}

Contents read_sharded(const InputFile& index, Inputs& inputs) {
  Contents whole{"", Dict(), {}};
  std::map<std::string, Shard> shards;
  for (const auto& [tensor, shard_name] : ShardIndex(index.bytes(), index.path()).weight_map) {
    if (!shards.contains(shard_name)) shards[shard_name] = load_shard(index, shard_name, inputs, whole);
    auto found = shards[shard_name].extract(tensor);
    if (!found)
      index.fail(cat("it puts ", quote(tensor), " in ", quote(shard_name), ", which does not hold it"));
    whole.tree.as<Dict>().append(tensor, std::move(found.mapped()));
  }
  for (const auto& [shard_name, left] : shards) {
    if (left.empty()) continue;
    index.fail(cat("its shard ", quote(shard_name), " also holds ", quote(left.begin()->first),
                   ", which the weight_map does not put there; mend the index"));
  }
  return whole;
}

}  // namespace mstore
