#include "formats/folder/shard_index.hpp"

#include <filesystem>
#include <map>
#include <set>
#include <unordered_map>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/dcp/absent_ranks.hpp"
#include "formats/folder/weight_files.hpp"
#include "formats/io/json.hpp"
#include "formats/registry.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

/// Joins the shards' tensors in the order of their index. Where the two disagree it does as transformers
/// does, which loads whatever the shards hold, in the order of their names.
class ShardJoiner {
 public:
  ShardJoiner(const InputFile& index, Inputs& inputs) : index_(index), inputs_(inputs) {}

  Contents run() {
    const ShardIndex parsed(index_.bytes().read(), index_.path());
    std::map<std::string, Dict> shards;
    for (const auto& [tensor, shard] : parsed.weight_map()) {
      if (!shards.contains(shard)) shards[shard] = load(shard);
    }
    for (auto& [shard, tensors] : shards) hold(shard, tensors);

    Dict& tree = whole_.tree.as<Dict>();
    for (const auto& [tensor, shard] : parsed.weight_map()) {
      if (const auto found = held_.extract(tensor)) {
        if (*found.mapped().shard != shard) misplaced_.push_back(tensor);
        tree.append(tensor, std::move(*found.mapped().value));
      } else if (WeightsName::of(shard).parts > shards.size()) {
        index_.fail(cat("it puts ", quote(tensor), " in ", quote(shard),
                        ", which does not hold it, and it does not name all the shards; mend the index"));
      } else {
        absent_.push_back(tensor);
      }
    }
    for (const auto& [shard, tensors] : shards) {
      for (const Member& member : tensors.members) {
        const auto found = held_.extract(key_text(member.key));
        if (!found) continue;
        misplaced_.push_back(found.key());
        tree.append(found.key(), std::move(*found.mapped().value));
      }
    }
    if (tree.members.empty()) index_.fail("its shards hold no tensors; download them again");
    if (absent_.empty()) dcp::require_indexed_size(index_, whole_);
    warn_of("lists tensors that no shard holds", absent_);
    warn_of("omits or misplaces tensors, which are read from where they are", misplaced_);
    warn_of("has shards that repeat tensors, of which the last shard's are read", repeated_);
    if (!disputed_.empty()) {
      report_warning(cat("the shards disagree on the metadata ",
                         quote_some({disputed_.begin(), disputed_.end()}), "; the first is kept"));
    }
    return std::move(whole_);
  }

 private:
  struct Held {
    const std::string* shard;
    Value* value;
  };

  void hold(const std::string& shard, Dict& tensors) {
    for (Member& member : tensors.members) {
      const auto [place, fresh] = held_.try_emplace(key_text(member.key));
      if (!fresh && place->second.shard == &shard)
        index_.fail(cat("its shard ", quote(shard), " has two tensors named ", quote(place->first)));
      if (!fresh) repeated_.push_back(place->first);
      place->second = {&shard, &member.value};
    }
  }

  void warn_of(std::string_view fault, const std::vector<std::string>& tensors) const {
    if (!tensors.empty()) report_warning(cat(quote(index_.path()), " ", fault, ": ", quote_some(tensors)));
  }

  Dict load(const std::string& name) {
    std::optional<os::File> file = os::File::open_if_present(cat(os::parent_of(index_.path()), "/", name));
    if (!file) index_.fail(cat("its shard ", quote(name), " is missing; download it into the same folder"));
    const InputFile& input = inputs_.add(std::move(*file));
    Contents part = read_shard(input, inputs_);
    if (part.tree.get_if<Dict>() == nullptr || !part.attachments.files.empty() || part.attachments.graph)
      input.fail("a shard must hold only a dict of tensors; name the file itself");
    whole_.format = part.format;
    whole_.checksummed &= part.checksummed;
    merge(std::move(part.attachments.metadata));
    return std::move(part.tree.as<Dict>());
  }

  void merge(Dict metadata) {
    std::vector<Member>& merged = whole_.attachments.metadata.members;
    for (Member& member : metadata.members) {
      const auto [place, fresh] = places_.try_emplace(key_text(member.key), merged.size());
      if (fresh) {
        merged.push_back(std::move(member));
      } else if (merged[place->second].value != member.value) {
        disputed_.insert(place->first);
      }
    }
  }

  const InputFile& index_;
  Inputs& inputs_;
  Contents whole_{"", Dict(), {}, true};
  /// The tensors that are not in the tree yet.
  std::unordered_map<std::string, Held> held_;
  std::vector<std::string> absent_;
  std::vector<std::string> misplaced_;
  std::vector<std::string> repeated_;
  /// Of the keys in the merged metadata.
  std::unordered_map<std::string, std::size_t> places_;
  std::set<std::string> disputed_;
};

}  // namespace

bool looks_like_json(Stretch bytes) {
  // Byte order marks and UTF-16 pass, for the parser to accept or to name.
  using namespace std::string_view_literals;
  const std::string_view start = bytes.head(4096);
  const std::size_t first = start.find_first_not_of(" \t\r\n\xef\xbb\xbf\xff\xfe\0"sv);
  return first != std::string_view::npos && start[first] == '{';
}

ShardIndex::ShardIndex(std::string_view text, const std::string& origin)
    : text_(text), document_(parse_json(text, origin)) {
  const Value* map = document_.get_if<Dict>() != nullptr ? document_.as<Dict>().find("weight_map") : nullptr;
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
    weight_map_.emplace_back(key_text(member.key), shard);
  }
}

std::string ShardIndex::with_shards(const WeightMap& shards, std::optional<std::uint64_t> total_size) const {
  Value updated = document_;
  Dict map;
  for (const auto& [tensor, shard] : shards) map.append(tensor, shard);
  updated.as<Dict>().set("weight_map", std::move(map));
  Value* metadata = updated.as<Dict>().find("metadata");
  Dict* totals = metadata != nullptr ? metadata->get_if<Dict>() : nullptr;
  if (total_size && totals != nullptr && totals->find("total_size") != nullptr)
    totals->set("total_size", *total_size);
  return updated == document_ ? std::string(text_) : to_json(updated, 2) + "\n";
}

Contents read_sharded(const InputFile& index, Inputs& inputs) {
  return ShardJoiner(index, inputs).run();
}

}  // namespace mstore
