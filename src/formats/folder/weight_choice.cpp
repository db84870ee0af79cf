#include "formats/folder/weight_choice.hpp"

#include <algorithm>
#include <filesystem>
#include <map>
#include <tuple>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder/shard_index.hpp"
#include "formats/folder/weight_files.hpp"
#include "formats/io/json.hpp"
#include "formats/registry.hpp"

namespace mstore {
namespace {

/// In a config.json, it names the file or the index to load.
constexpr std::string_view explicit_key = "transformers_weights";

/// One file, the parts of a split file, or an index with the files that are named as its shards.
struct WeightSet {
  /// Of `files[0]`.
  WeightsName name;
  std::vector<std::string> files;
  /// What it has in common with the same weights in another format or precision.
  std::string identity;
  /// 0 if the configuration names it, 1 if the library looks for it, 2 if that needs `variant=`, else 3.
  int claim = 3;

  bool lacks_index() const {
    return !name.is_index && name.parts > 1 && !name.is_rank_shard && formats()[name.format].name != "gguf";
  }
};

auto rank_among_copies(const WeightSet& set) {
  // transformers prefers one file to an index. diffusers does the reverse, as must a name of no library's.
  const bool preferred = set.name.is_index != (set.name.library() == Library::transformers);
  return std::tuple(set.lacks_index(), set.name.is_rank_shard, set.claim, set.name.format,
                    set.name.stem != set.name.base(), set.name.library() == Library::none, !preferred);
}

auto rank_among_models(const WeightSet& set) {
  const bool is_main = set.identity == "model" || set.identity == "diffusion_model";
  return std::tuple(set.claim, set.name.format, set.name.is_auxiliary(), !set.name.is_index, !is_main);
}

bool is_copy(const WeightSet& set, const WeightSet& model) {
  // With no library to say otherwise, "pytorch_model.bin" is what any safetensors file beside it came from.
  const bool is_original = set.identity == "model" && set.name.format > model.name.format && model.claim == 3;
  return set.identity == model.identity || is_original || !is_same_family(set.name.format, model.name.format);
}

class FolderChooser {
 public:
  FolderChooser(const FolderView& view, const std::string& folder) : view_(view), folder_(folder) {}

  WeightChoice run(const std::vector<std::string>& paths, bool others) {
    gather(paths);
    const bool is_side = others && is_side_folder(view_, folder_);
    if ((is_side && has_several_leading_sets()) || (others && was_consolidated())) return {.skipped = paths};
    if (sets_.size() > 1) weigh_claims();
    for (WeightSet& set : sets_) copies_[set.identity].push_back(&set);

    Sets leaders;
    for (auto& [identity, copies] : copies_) std::ranges::copy(best_of(copies), std::back_inserter(leaders));
    if (leaders.empty()) return {.skipped = paths};
    const Sets best = break_tie(least(leaders, rank_among_models));
    if (best.size() > 1) return settle_tie(best, paths, others);

    choice_.model = files_of(*best.front());
    if (best.front()->lacks_index() && choice_.model.size() > 1) return {.rivals = choice_.model};
    std::set<std::string> placed(choice_.model.begin(), choice_.model.end());
    for (const WeightSet* set : leaders) {
      if (is_copy(*set, *best.front())) continue;
      for (const std::string& path : set->files) {
        if (placed.insert(path).second) choice_.kept.push_back(path);
      }
    }
    std::ranges::copy_if(paths, std::back_inserter(choice_.skipped),
                         [&](const std::string& path) { return !placed.contains(path); });
    return std::move(choice_);
  }

 private:
  using Sets = std::vector<WeightSet*>;

  void gather(const std::vector<std::string>& paths) {
    std::map<std::tuple<std::string, std::size_t, std::uint64_t, bool>, std::size_t> places;
    std::set<std::string> stems;
    // An index comes before its shards.
    for (const bool indexes : {true, false}) {
      for (const std::string& path : paths) {
        WeightsName name = WeightsName::of(path);
        if (name.is_index != indexes) continue;
        stems.insert(name.stem);
        const auto index = places.find({name.stem, name.format, 0, name.is_rank_shard});
        const bool has_index = name.parts > 0 && index != places.end();
        const std::size_t place =
            has_index ? index->second
            : name.is_index || name.parts > 0
                ? places.try_emplace({name.stem, name.format, name.parts, name.is_rank_shard}, sets_.size())
                      .first->second
                : sets_.size();
        if (place == sets_.size()) sets_.push_back({std::move(name)});
        sets_[place].files.push_back(path);
      }
    }
    for (WeightSet& set : sets_) set.identity = set.name.identity(stems);
  }

  bool has_several_leading_sets() const {
    std::map<std::size_t, std::size_t> counts;
    for (const WeightSet& set : sets_)
      counts[role_by_name(set.files[0]).rank] +=
          set.lacks_index() || set.name.is_rank_shard ? set.files.size() : 1;
    return counts.begin()->second > 1;
  }

  /// torch leaves the ranks' shards in this folder once it has joined them in the one above.
  bool was_consolidated() const {
    return ("/" + folder_).ends_with("/sharded/") &&
           std::ranges::all_of(sets_, [](const WeightSet& set) { return set.name.is_rank_shard; });
  }

  /// Empty if it is malformed, which matters here only if it may name the weights.
  Dict read_configuration() const {
    const std::string path = folder_ + "config.json";
    std::string text = view_.read(path);
    // Python writes these, as for Mamba's time_step_limit, though JSON lacks them.
    for (const std::string_view word : {"Infinity", "NaN"}) {
      for (std::size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
        if (at > 0 && std::string_view(" \t\n:,[-").find(text[at - 1]) != std::string_view::npos)
          text.replace(at, word.size(), "0" + std::string(word.size() - 1, ' '));
      }
    }
    try {
      const Value parsed = parse_json(text, path);
      return parsed.get_if<Dict>() != nullptr ? parsed.as<Dict>() : Dict();
    } catch (const FormatError& error) {
      if (text.find(explicit_key) != std::string::npos)
        report_warning(cat(error.what(), "; so its ", explicit_key, " is not followed"));
      return {};
    }
  }

  /// A folder with a library's configuration file has its weights where that library looks.
  void weigh_claims() {
    Library library = Library::peft;
    const Value* named = nullptr;
    Dict configuration;
    if (view_.taken.contains(folder_ + "config.json")) {
      configuration = read_configuration();
      named = configuration.find(std::string(explicit_key));
      const bool looks_like_diffusers =
          configuration.find("model_type") == nullptr && std::ranges::any_of(sets_, [](const WeightSet& set) {
            return set.name.library() == Library::diffusers;
          });
      library = configuration.find("_class_name") != nullptr || looks_like_diffusers ? Library::diffusers
                                                                                     : Library::transformers;
    } else if (!view_.taken.contains(folder_ + "adapter_config.json")) {
      return;
    }
    for (WeightSet& set : sets_) {
      if (set.name.library() == library && !set.lacks_index()) set.claim = set.name.is_variant() ? 2 : 1;
      if (named != nullptr && *named == Value(set.files[0].substr(folder_.size()))) set.claim = 0;
    }
  }

  /// Empty if the index is malformed, which opening it will report.
  const std::set<std::string>& shards_of(const WeightSet& set) {
    const auto [known, fresh] = shards_.try_emplace(set.files[0]);
    if (!fresh) return known->second;
    try {
      const std::string text = view_.read(set.files[0]);
      const ShardIndex index(text, set.files[0]);
      for (const auto& [tensor, shard] : index.weight_map()) known->second.insert(folder_ + shard);
    } catch (const FormatError&) {
      known->second.clear();
    }
    return known->second;
  }

  template <typename Test>
  bool is_index_with_no_shard(const WeightSet& set, const Test& test) {
    return set.name.is_index && !shards_of(set).empty() && std::ranges::none_of(shards_of(set), test);
  }

  /// Left behind by a later save.
  bool is_stale(const WeightSet& set) { return is_index_with_no_shard(set, view_.exists); }

  /// An index whose shards are excluded, or one that came with "*.json" when other weights were selected.
  bool is_unwanted(const WeightSet& set) {
    const FileFilter& filter = view_.filter;
    if (!filter.is_narrowed() || filter.names(set.files[0])) return false;
    if (filter.selects() && std::ranges::any_of(sets_, [](const WeightSet& other) {
          return !other.name.is_index || other.files.size() > 1;
        }))
      return is_index_with_no_shard(set,
                                    [&](const std::string& shard) { return view_.taken.contains(shard); });
    return is_index_with_no_shard(set, [&](const std::string& shard) { return !filter.excludes(shard); });
  }

  std::vector<std::string> files_of(const WeightSet& set) {
    if (!set.name.is_index) return set.files;
    std::vector<std::string> files = {set.files[0]};
    for (const std::string& shard : shards_of(set)) {
      if (view_.filter.excludes(shard)) {
        throw ArgumentError(cat(quote(shard), " is excluded, and is a shard of ", quote(set.files[0]),
                                "; exclude the index too, or none of its shards"));
      }
      files.push_back(shard);
    }
    return files;
  }

  template <typename Rank>
  static Sets least(Sets sets, const Rank& rank) {
    const auto lowest =
        rank(**std::ranges::min_element(sets, {}, [&](const WeightSet* set) { return rank(*set); }));
    std::erase_if(sets, [&](const WeightSet* set) { return rank(*set) != lowest; });
    return sets;
  }

  /// Several, if they are precisions of which none is the plain one.
  Sets best_of(Sets copies) {
    while (!copies.empty()) {
      Sets best = least(copies, rank_among_copies);
      WeightSet* first = best.front();
      for (WeightSet* index : copies) {
        // A lone shard may be named as a whole file is.
        const bool is_beside = index->name.is_index && !first->name.is_index && first->claim > 0 &&
                               index->name.stem == first->name.stem &&
                               index->name.format == first->name.format;
        if (is_beside && shards_of(*index).contains(first->files[0])) return {index};
      }
      // With no copy to fall back on, opening a stale index says what is missing.
      if (!is_unwanted(*first) && (copies.size() == 1 || !is_stale(*first))) return best;
      std::erase(copies, first);
    }
    return {};
  }

  /// By the first name that `select` spells out, or else by the name that the others go on from.
  Sets break_tie(Sets tied) const {
    tied = least(tied, [&](const WeightSet& set) { return view_.filter.position_of(set.files[0]); });
    // Opening a split file that lacks a part says so, and the other may be that part under a wrong name.
    for (WeightSet* set : tied) {
      if (!set->lacks_index() && !set->name.is_rank_shard && set->files.size() < set->name.parts)
        return {set};
    }
    WeightSet* plainest =
        *std::ranges::min_element(tied, {}, [](const WeightSet* set) { return set->name.stem.size(); });
    const std::string& stem = plainest->name.stem;
    const bool leads = std::ranges::all_of(tied, [&](const WeightSet* set) {
      return set == plainest || set->name.stem.starts_with(stem + "_") ||
             set->name.stem.starts_with(stem + "-");
    });
    return leads ? Sets{plainest} : tied;
  }

  /// A subfolder with no configuration is a collection, such as of adapters, and not a part of the model.
  WeightChoice settle_tie(const Sets& tied, const std::vector<std::string>& paths, bool others) const {
    const bool is_needed = view_.exists(folder_ + "config.json") || folder_.empty();
    const bool has_leader = view_.taken.contains("config.json") || view_.taken.contains("model_index.json");
    if (others && has_leader && !is_needed) return {.kept = paths};
    WeightChoice refusal;
    for (const WeightSet* set : tied) refusal.rivals.push_back(set->files[0]);
    std::ranges::sort(refusal.rivals);
    return refusal;
  }

  const FolderView& view_;
  const std::string& folder_;
  std::vector<WeightSet> sets_;
  /// By identity.
  std::map<std::string, Sets> copies_;
  /// By index.
  std::map<std::string, std::set<std::string>> shards_;
  WeightChoice choice_;
};

}  // namespace

WeightChoice choose_weights(const FolderView& view, const std::string& folder,
                            const std::vector<std::string>& paths, bool others) {
  return paths.empty() ? WeightChoice() : FolderChooser(view, folder).run(paths, others);
}

void refuse_rivals(const std::string& origin, const std::vector<std::string>& rivals) {
  const bool are_shards = std::ranges::all_of(rivals, [&](const std::string& path) {
    return WeightsName::of(path).parts > 1 && WeightsName::of(path).stem == WeightsName::of(rivals[0]).stem;
  });
  throw FormatError(cat(quote(origin), " holds several sets of weights: ", quote_some(rivals),
                        are_shards
                            ? "; if they are shards of one model, include their .index.json"
                            : "; choose one with select, and select '*' too for the folder's other files"));
}

bool holds_another_copy(const std::string& folder) {
  return std::ranges::any_of(std::filesystem::path(folder), [](const std::filesystem::path& part) {
    return matches_any({"onnx", "openvino", "coreml", "metal", "tflite", "original", "checkpoint-*",
                        "last-checkpoint", "global_step*"},
                       part);
  });
}

bool is_side_folder(const FolderView& view, const std::string& folder) {
  return folder.empty() ? view.taken.contains("model_index.json") : holds_another_copy(folder);
}

}  // namespace mstore
