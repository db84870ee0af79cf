#include "transfer/base_finder.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "store/snapshot.hpp"

namespace mstore {
namespace {

constexpr std::size_t most_earlier_versions = 64;
constexpr std::size_t most_base_candidates = 2048;
constexpr int most_vain_searches = 3;
constexpr std::size_t finalists = 16;
constexpr std::size_t first_probes = 3;
constexpr std::size_t final_probes = 16;
/// Sending less than this takes less time than the search.
constexpr std::uint64_t smallest_searched = 256 << 10;

}  // namespace

std::shared_ptr<const StoredModel> BaseFinder::open(const Digest& id) const {
  try {
    std::shared_ptr<const StoredModel> model = open_by_id(store_, id, true);
    return model && model->lost_segment() == nullptr ? model : nullptr;
  } catch (const CorruptError&) {
    return nullptr;
  }
}

std::optional<BaseModel> BaseFinder::find(SampledModel& model, const std::string& name,
                                          std::span<const Commit> earlier) {
  const Digest& id = model.model().manifest().id();
  std::optional<BaseModel> previous;
  for (std::size_t back = 1; !previous && back <= std::min(earlier.size(), most_earlier_versions); ++back) {
    const Commit& commit = earlier[earlier.size() - back];
    if (auto found = open(commit.id))
      previous = {cat(name, ":v", commit.number), std::move(found), back == 1};
  }
  if (previous) {
    SampledModel sampled(previous->model);
    if (previous->model->manifest().id() == id || Pairing(model, sampled).mean_distance(final_probes) < 1)
      return previous;
  }
  if (model.model().description().logical_bytes() < smallest_searched ||
      vain_searches_[name] >= most_vain_searches)
    return previous;
  std::optional<BaseModel> other = nearest(model);
  if (!other) ++vain_searches_[name];
  return other ? other : previous;
}

const std::vector<BaseFinder::Candidate>& BaseFinder::local_versions() {
  if (local_) return *local_;
  std::vector<Candidate> all;
  for (const Digest& hash : store_.name_hashes()) {
    try {
      History history = History::read(store_, hash);
      for (const Commit& commit : history.commits())
        all.push_back({cat(history.name(), ":v", commit.number), commit.id, commit.created});
    } catch (const CorruptError&) {
      // Another name's damage is not this call's error.
    }
  }
  std::ranges::sort(all, std::greater(), &Candidate::created);
  return local_.emplace(std::move(all));
}

std::optional<BaseModel> BaseFinder::nearest(SampledModel& model) {
  if (held_.empty()) return {};
  // For each round of the search, so that it takes a small share of the time that the bytes would.
  const std::uint64_t comparisons =
      std::clamp<std::uint64_t>(model.model().description().logical_bytes() >> 12, 4096, 250'000);
  const auto distance_to = [&](const Candidate& candidate, std::size_t probes, std::size_t rivals) {
    store_.context().report({"comparing"});
    const std::shared_ptr<const StoredModel> other = open(candidate.id);
    if (!other) return 1.0;
    SampledModel sampled(other);
    return Pairing(model, sampled, static_cast<std::int64_t>(comparisons / rivals)).mean_distance(probes);
  };
  std::unordered_set<Digest> tried{model.model().manifest().id()};
  std::vector<std::pair<double, const Candidate*>> ranked;
  for (const Candidate& candidate : local_versions()) {
    if (held_.contains(candidate.id) && ranked.size() < most_base_candidates &&
        tried.insert(candidate.id).second)
      ranked.emplace_back(0, &candidate);
  }
  for (const std::size_t probes : {first_probes, final_probes}) {
    if (probes == first_probes && ranked.size() <= finalists) continue;
    for (auto& [distance, candidate] : ranked) distance = distance_to(*candidate, probes, ranked.size());
    std::ranges::sort(ranked);
    ranked.resize(std::min(ranked.size(), finalists));
  }
  if (ranked.empty() || ranked[0].first >= 1) return {};
  std::shared_ptr<const StoredModel> found = open(ranked[0].second->id);
  return found ? std::optional(BaseModel{ranked[0].second->ref, std::move(found)}) : std::nullopt;
}

}  // namespace mstore
