#include "formats/dcp/absent_ranks.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/dcp/rank_shards.hpp"
#include "formats/io/json.hpp"
#include "tree/names.hpp"

namespace mstore::dcp {
namespace {

/// None if it is not there. A witness that cannot be read has nothing to say.
Value json_member(const std::string& text, const std::string& key) {
  try {
    const Value parsed = parse_json(text, "");
    const Value* member = parsed.get_if<Dict>() != nullptr ? parsed.as<Dict>().find(key) : nullptr;
    return member != nullptr ? *member : Value();
  } catch (const FormatError&) {
    return {};
  }
}

bool is_token_table(const std::string& name) {
  return std::ranges::any_of(
      std::array{".embed_tokens.weight", ".wte.weight", ".word_embeddings.weight", ".embed_in.weight"},
      [&](const char* ending) { return ("." + name).ends_with(ending); });
}

/// Of a model's shapes, this one is given alike by every configuration. A table may be padded, and a model
/// may have smaller ones besides.
void require_whole_vocabulary(const std::string& folder, const Dict& tensors, const std::string& config) {
  const Value size = json_member(config, "vocab_size");
  if (size.get_if<std::int64_t>() == nullptr) return;
  std::string longest;
  std::int64_t rows = -1;
  for (const Member& member : tensors.members) {
    const auto* tensor = member.value.get_if<TensorView>();
    if (tensor == nullptr || tensor->rank() != 2 || tensor->shape()[0] <= rows) continue;
    if (!is_token_table(key_text(member.key))) continue;
    longest = key_text(member.key);
    rows = tensor->shape()[0];
  }
  if (rows < 0 || rows >= size.as<std::int64_t>()) return;
  throw FormatError(
      cat("the shards in ", quote(folder), " have ", rows, " rows of ", quote(longest), ", and its ",
          Witnesses::config_name, " has a vocab_size of ", size.as<std::int64_t>(),
          "; copy the files of every rank there, or exclude that file if it is another model's"));
}

std::vector<std::string> listed_and_absent(const Dict& tensors, const std::string& index) {
  const Value listed = json_member(index, "weight_map");
  if (listed.get_if<Dict>() == nullptr) return {};
  std::set<Key> held;
  for (const Member& member : tensors.members) held.insert(member.key);
  std::vector<std::string> absent;
  for (const Member& member : listed.as<Dict>().members) {
    if (!held.contains(member.key)) absent.push_back(key_text(member.key));
  }
  return absent;
}

}  // namespace

void report_absent_ranks(const std::vector<std::string>& paths, const Dict& tensors,
                         const Witnesses& witnesses) {
  const std::string folder = os::parent_of(paths[0]);
  require_whole_vocabulary(folder, tensors, witnesses.config);
  std::map<std::uint64_t, std::set<std::uint64_t>> ranks_by_file;
  RankShardName last;
  for (const std::string& path : paths) {
    const RankShardName name = RankShardName::of(path).value();
    ranks_by_file[name.file].insert(name.rank);
    if (name.rank > last.rank) last = name;
  }
  const bool has_no_hole =
      ranks_by_file.size() == last.files &&
      std::ranges::all_of(ranks_by_file, [&](const auto& file) { return file.second.size() == last.rank; });
  if (const std::vector<std::string> absent = listed_and_absent(tensors, witnesses.index); !absent.empty()) {
    report_warning(cat("the shards in ", quote(folder), " lack ", quote_some(absent), ", which its ",
                       Witnesses::index_name, " lists; see that the files of every rank are there"));
  } else if (has_no_hole) {
    warn_of_uncounted_ranks(folder, last.rank);
  } else {
    report_warning(cat(quote(folder), " has ", paths.size(), " shards, not ", last.files, " for each of ",
                       last.rank,
                       " ranks; unless no other had anything to hold, tensors or their ends are missing"));
  }
}

void require_indexed_size(const InputFile& index, const Contents& contents) {
  if (contents.attachments.metadata.find(sharding_key) == nullptr) return;
  const Value about = json_member(index.bytes().copy(), "metadata");
  const Value* total = about.get_if<Dict>() != nullptr ? about.as<Dict>().find("total_size") : nullptr;
  if (total == nullptr || total->get_if<std::int64_t>() == nullptr) return;
  std::uint64_t bytes = 0;
  for_each_tensor(contents.tree, [&](const TensorView& tensor) { bytes += tensor.nbytes(); });
  if (std::cmp_greater_equal(bytes, total->as<std::int64_t>())) return;
  index.fail(cat("it counts ", total->as<std::int64_t>(), " bytes, and its files hold ", bytes,
                 ", as when ranks overwrite each other's pieces; save it again with save_distributed=True"));
}

void warn_of_uncounted_ranks(const std::string& folder, std::uint64_t ranks) {
  report_warning(cat(quote(folder), " has the files of ", ranks, ranks == 1 ? " rank" : " ranks",
                     " of a torch.distributed.checkpoint, which do not say how many saved it; check that ",
                     "number, since if there were more, tensors or their ends are missing"));
}

}  // namespace mstore::dcp
