#include "arena/budget.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace mstore::budget {
namespace {

using Held = std::vector<std::optional<Location>>;

/// A version that passes the budget frees at least this many more, so that the next ones need not.
constexpr std::size_t least_segment_headroom = 2;

std::uint64_t room_for(const ChunkShape& shape) {
  return round_up(shape.length(), chunk_alignment);
}

/// Stops sharing the segments that hold the fewest bytes.
void give_up_segments(std::span<const ChunkShape> shapes, Held& held, std::uint64_t segment_size,
                      const std::function<bool(const Digest&)>& is_own) {
  std::unordered_map<Digest, std::uint64_t> bytes_in;
  std::uint64_t model_bytes = 0;
  std::uint64_t new_bytes = 0;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    model_bytes += room_for(shapes[i]);
    if (!held[i]) new_bytes += room_for(shapes[i]);
    if (held[i] && !held[i]->zero()) bytes_in[held[i]->segment] += room_for(shapes[i]);
  }
  std::unordered_set<Digest> given_up;
  std::uint64_t given_up_bytes = 0;
  const std::size_t allowed = segments(model_bytes, segment_size);
  const auto leaves = [&](std::size_t headroom) {
    const std::size_t made = divide_up(new_bytes + given_up_bytes, segment_size);
    return bytes_in.size() - given_up.size() + made + headroom <= allowed;
  };
  if (leaves(0)) return;

  std::vector<std::pair<std::uint64_t, Digest>> smallest_first;
  for (const auto& [segment, bytes] : bytes_in) {
    if (!is_own || !is_own(segment)) smallest_first.emplace_back(bytes, segment);
  }
  std::ranges::sort(smallest_first);
  std::uint64_t largest = 0;
  bool reached_large_ones = false;
  for (const auto& [bytes, segment] : smallest_first) {
    // A quarter of the budget is taken where it comes cheap, but it is no reason to touch a large segment.
    const bool needed = !leaves(least_segment_headroom) || !worth_joining(largest, given_up_bytes);
    const bool cheap =
        !leaves(allowed / 4) && !reached_large_ones && worth_joining(bytes, given_up_bytes + bytes);
    if ((!needed && !cheap) || bytes >= segment_size / 2) break;
    reached_large_ones |= !given_up.empty() && bytes > 2 * given_up_bytes;
    given_up.insert(segment);
    given_up_bytes += largest = bytes;
  }
  for (std::optional<Location>& place : held) {
    if (place && !place->zero() && given_up.contains(place->segment)) place.reset();
  }
}

/// Chunks that follow each other in a storage and in a segment. Zeros lie between runs, and are none.
struct Run {
  std::size_t first;
  std::size_t end;
  /// The bytes that storing it afresh would add.
  std::uint64_t cost;
  /// Its neighbours in the storage.
  std::optional<std::size_t> before;
  std::optional<std::size_t> after;
};

/// The chunks to store afresh, each in its turn, so that they become one run with their neighbours. `fresh`
/// ones are about to be stored anyway.
std::vector<bool> give_up_runs(std::span<const ChunkShape> shapes, const Placement& places,
                               const std::vector<bool>& fresh, std::size_t most_runs) {
  std::vector<Run> all;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    if (shapes[i].storage_size <= chunk_size || places[i].zero()) continue;
    if (all.empty() || all.back().end <= i - shapes[i].index) {
      all.push_back({i, i, 0});
    } else if (places[i] != places[i - 1].next()) {
      all.back().after = all.size();
      all.push_back({i, i, 0, all.size() - 1});
    }
    ++all.back().end;
    all.back().cost += fresh[i] ? 0 : shapes[i].length();
  }

  // Each break, by what it would cost to mend and the run that it follows.
  std::set<std::pair<std::uint64_t, std::size_t>> breaks;
  const auto break_after = [&](std::size_t run) {
    const Run& next = all[*all[run].after];
    return std::pair(all[run].cost + (next.first - all[run].end) * chunk_size + next.cost, run);
  };
  for (std::size_t run = 0; run < all.size(); ++run) {
    if (all[run].after) breaks.insert(break_after(run));
  }
  std::vector<bool> joined(shapes.size());
  if (breaks.size() <= most_runs) return joined;

  std::vector<bool> grown(all.size());
  // A little further than it must, so that the next versions need not.
  while (breaks.size() > most_runs - most_runs / 64) {
    const std::size_t left = breaks.extract(breaks.begin()).value().second;
    const std::size_t right = *all[left].after;
    if (all[left].before) breaks.erase(break_after(*all[left].before));
    if (all[right].after) breaks.erase(break_after(right));
    all[left] = {all[left].first, all[right].end, 0, all[left].before, all[right].after};
    grown[left] = true;
    grown[right] = false;
    if (all[left].before) breaks.insert(break_after(*all[left].before));
    if (!all[left].after) continue;
    all[*all[left].after].before = left;
    breaks.insert(break_after(left));
  }
  for (std::size_t run = 0; run < all.size(); ++run) {
    for (std::size_t i = all[run].first; grown[run] && i < all[run].end; ++i) joined[i] = true;
  }
  return joined;
}

/// Equal chunks are appended once, unless they are `joined` to their neighbours.
Placement lay_out(std::span<const ChunkShape> shapes, std::span<const Digest> digests, const Held& held,
                  const std::vector<bool>& joined, const Append& append) {
  Placement places(shapes.size());
  std::unordered_map<Digest, std::size_t> appended;
  bool on_huge_pages = false;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    // A mere patch is not worth the padding.
    if (shapes[i].index == 0) {
      on_huge_pages = shapes[i].storage_size >= huge_storage &&
                      std::ranges::none_of(std::span(held).subspan(i, 8), &Held::value_type::has_value);
    }
    if (held[i] && !joined[i]) {
      places[i] = *held[i];
      continue;
    }
    std::size_t& earlier = appended.try_emplace(digests[i], i).first->second;
    if (earlier != i && !joined[i] && places[earlier].suits(shapes[i]) &&
        shapes[earlier].length() == shapes[i].length()) {
      places[i] = places[earlier];
    } else {
      places[earlier = i] = append(i, alignment_for_new(shapes[i], on_huge_pages));
    }
  }
  return places;
}

}  // namespace

Spread Spread::of(std::span<const ChunkShape> shapes, const Placement& places,
                  const Environment& environment) {
  std::unordered_set<Digest> used;
  std::size_t breaks = 0;
  std::uint64_t bytes = 0;
  const Digest* last = nullptr;
  bool storage_has_run = false;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    bytes += room_for(shapes[i]);
    storage_has_run &= shapes[i].index > 0;
    if (places[i].zero()) continue;
    if (std::exchange(storage_has_run, true) && places[i] != places[i - 1].next()) ++breaks;
    if (last == nullptr || *last != places[i].segment) used.insert(*(last = &places[i].segment));
  }
  return {used.size(), breaks, budget::segments(bytes, environment.segment_size), environment.most_runs};
}

Placement place(std::span<const ChunkShape> shapes, std::span<const Digest> digests, Held held,
                const Environment& environment, const Append& append,
                const std::function<bool(const Digest&)>& is_own) {
  give_up_segments(shapes, held, environment.segment_size, is_own);
  // A rehearsal in a segment that is never made shows the runs.
  std::vector<bool> fresh(shapes.size());
  Location end{Digest::random(), 1};
  const Placement rehearsed = lay_out(shapes, digests, held, std::vector<bool>(shapes.size()),
                                      [&](std::size_t number, std::uint64_t alignment) {
                                        fresh[number] = true;
                                        const Location start{end.segment, round_up(end.offset, alignment)};
                                        end.offset = start.offset + shapes[number].length();
                                        return start;
                                      });
  return lay_out(shapes, digests, held, give_up_runs(shapes, rehearsed, fresh, environment.most_runs),
                 append);
}

}  // namespace mstore::budget
