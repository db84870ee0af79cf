#include "store/upkeep/kinship.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <unordered_map>

#include "store/snapshot.hpp"

namespace mstore {
namespace {

/// Sorts chunks into circles, each with exactly the same holders, so that no chunk needs a list of its own.
class Circles {
 public:
  /// Names are added oldest first, and `name` is the place of `kin` among them.
  void add(std::size_t name, const std::unordered_map<Location, std::uint32_t>& chunks, Kin& kin) {
    std::map<std::size_t, std::size_t> successors;
    for (const auto& [location, length] : chunks) {
      std::size_t& circle = circle_of_[location];
      const auto [successor, fresh] = successors.try_emplace(circle, circles_.size());
      if (fresh) circles_.push_back({circle, name});
      if (circle != nobody) circles_[circle].bytes -= length;
      circle = successor->second;
      circles_[circle].bytes += length;
      kin.stored_bytes += length;
    }
    std::vector<Circle> shared;
    for (const auto& [former, joined] : successors) {
      if (former != nobody) shared.push_back(circles_[joined]);
    }
    while (!shared.empty()) kin.shares.push_back(take_largest_share(shared));
  }

  void count_exclusive(std::vector<Kin>& names) const {
    for (const Circle& circle : std::span(circles_).subspan(1)) {
      if (circle.others == nobody) names[circle.newest].exclusive_bytes = circle.bytes;
    }
  }

 private:
  static constexpr std::size_t nobody = 0;

  /// The holders are `newest`, and those of the circle `others`.
  struct Circle {
    std::size_t others = nobody;
    std::size_t newest = 0;
    std::uint64_t bytes = 0;
  };

  Kin::Share take_largest_share(std::vector<Circle>& shared) const {
    std::map<std::size_t, std::uint64_t> held;
    for (const Circle& circle : shared) {
      for (std::size_t at = circle.others; at != nobody; at = circles_[at].others)
        held[circles_[at].newest] += circle.bytes;
    }
    const auto largest = std::ranges::max_element(held, {}, [](const auto& holder) { return holder.second; });
    std::erase_if(shared, [&](const Circle& circle) {
      std::size_t at = circle.others;
      while (at != nobody && circles_[at].newest != largest->first) at = circles_[at].others;
      return at != nobody;
    });
    return {largest->first, largest->second};
  }

  std::vector<Circle> circles_ = std::vector<Circle>(1);
  std::unordered_map<Location, std::size_t> circle_of_;
};

std::unordered_map<Location, std::uint32_t> chunks_of_models(const StoreDirectory& store,
                                                             const std::set<Digest>& ids) {
  std::unordered_map<Location, std::uint32_t> chunks;
  for (const Digest& id : ids) {
    store.context().report({"reading manifests"});
    // It may have been collected since its history was read.
    const std::optional<Manifest> manifest = read_manifest(store, id);
    if (!manifest) continue;
    manifest->for_each_chunk([&](std::uint32_t, const ChunkRecord& chunk) {
      if (!chunk.zero()) chunks.emplace(manifest->location(chunk), chunk.length);
    });
  }
  return chunks;
}

}  // namespace

std::vector<Kin> find_kinship(const StoreDirectory& store) {
  if (!store.exists()) return {};
  struct Named {
    std::int64_t since = INT64_MAX;
    Kin kin;
    std::set<Digest> ids;
  };
  std::vector<Named> all;
  for (const Digest& hash : store.name_hashes()) {
    History history = History::read(store, hash);
    if (history.size() == 0) continue;
    Named& named = all.emplace_back(Named());
    named.kin = {history.name(), history.size()};
    for (const Commit& commit : history.commits()) {
      named.since = std::min(named.since, commit.created);
      named.ids.insert(commit.id);
    }
  }
  std::ranges::sort(all, {}, [](const Named& named) { return std::tie(named.since, named.kin.name); });

  Circles circles;
  std::vector<Kin> names;
  for (Named& named : all) {
    circles.add(names.size(), chunks_of_models(store, named.ids), named.kin);
    names.push_back(std::move(named.kin));
  }
  circles.count_exclusive(names);
  return names;
}

}  // namespace mstore
