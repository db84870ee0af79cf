#include "transfer/held_chunks.hpp"

#include <algorithm>
#include <atomic>
#include <memory>

#include "base/text.hpp"

namespace mstore {

std::vector<std::optional<Location>> HeldChunks::find(const Catalog& catalog, const Placement& preferred,
                                                      const Proof& proof) {
  Search search{catalog, proof, catalog.shapes(),
                std::vector<std::optional<Location>>(catalog.digests.size())};
  std::vector<Candidate> candidates;
  for (std::size_t i = 0; i < preferred.size(); ++i) {
    if (!preferred[i].zero()) candidates.push_back({i, preferred[i]});
  }
  accept_sound(search, candidates);

  candidates.clear();
  std::vector<std::size_t> unknown;
  std::vector<Digest> digests;
  for (std::size_t i = 0; i < search.found.size(); ++i) {
    if (search.found[i]) continue;
    const auto known = sound_.find(catalog.digests[i]);
    if (is_zero_chunk(catalog.digests[i], search.shapes[i].length())) {
      search.found[i] = Location();
    } else if (known != sound_.end() && known->second.suits(search.shapes[i])) {
      candidates.push_back({i, known->second});
    } else {
      digests.push_back(catalog.digests[unknown.emplace_back(i)]);
    }
  }
  const std::vector<std::optional<Location>> hints = index_.find(digests);
  for (std::size_t i = 0; i < unknown.size(); ++i) {
    if (hints[i] && hints[i]->suits(search.shapes[unknown[i]])) candidates.push_back({unknown[i], *hints[i]});
  }
  accept_sound(search, candidates);
  hashes_.save();
  return std::move(search.found);
}

bool HeldChunks::confirm(const Catalog& catalog, const std::vector<std::optional<Location>>& held,
                         std::span<const std::size_t> numbers, const Proof& proof) {
  Search search{
      catalog, {proof.hashes, true}, catalog.shapes(), std::vector<std::optional<Location>>(held.size())};
  std::vector<Candidate> candidates;
  for (const std::size_t number : numbers) {
    if (const Location place = held[number].value_or(Location()); !place.zero())
      candidates.push_back({number, place});
  }
  accept_sound(search, candidates);
  return std::ranges::all_of(candidates,
                             [&](const Candidate& chunk) { return search.found[chunk.number].has_value(); });
}

void HeldChunks::accept_sound(Search& search, const std::vector<Candidate>& candidates) {
  const auto digest = [&](const Candidate& chunk) { return search.catalog.digests[chunk.number]; };
  const auto length = [&](const Candidate& chunk) { return search.shapes[chunk.number].length(); };
  const std::span<const Sha256> hashes = search.proof.hashes;
  const auto is_proven = [&](const Candidate& chunk) {
    return hashes_.find(chunk.place, length(chunk)) == hashes[chunk.number];
  };
  std::vector<Candidate> unread;
  std::uint64_t total = 0;
  for (const Candidate& chunk : candidates) {
    if (verdicts_.find(chunk.place, digest(chunk), length(chunk))) continue;
    if (!hashes.empty() && !search.proof.reread && is_proven(chunk)) {
      search.found[chunk.number] = chunk.place;
      continue;
    }
    // Until it has been read; this also keeps it from being listed twice.
    verdicts_.add(chunk.place, digest(chunk), length(chunk), false);
    total += length(unread.emplace_back(chunk));
  }

  std::vector<std::uint8_t> sound(unread.size());
  std::atomic<std::uint64_t> done = 0;
  context_.parallel_for(unread.size(), total, [&](std::size_t i) {
    const Candidate& chunk = unread[i];
    const auto memory = std::make_unique_for_overwrite<std::byte[]>(length(chunk));
    sound[i] = segments_.get(chunk.place.segment)
                   ->read_sound(chunk.place.offset, digest(chunk), {memory.get(), length(chunk)});
    if (sound[i] != 0 && !hashes.empty())
      hashes_.add(chunk.place, length(chunk), Sha256::of({memory.get(), length(chunk)}));
    const std::uint64_t before = done.fetch_add(length(chunk));
    if (before / chunk_size != (before + length(chunk)) / chunk_size)
      context_.report({"verifying", before, total});
  });
  for (std::size_t i = 0; i < unread.size(); ++i) {
    if (sound[i] == 0) continue;
    verdicts_.add(unread[i].place, digest(unread[i]), length(unread[i]), true);
    note_sound(digest(unread[i]), unread[i].place);
  }
  for (const Candidate& chunk : candidates) {
    if (!verdicts_.find(chunk.place, digest(chunk), length(chunk)).value_or(false)) continue;
    if (!hashes.empty() && !is_proven(chunk)) {
      throw ConflictError(cat("a chunk in ", quote(segments_.get(chunk.place.segment)->path()),
                              " and one of ", quote(search.catalog.description.origin),
                              " differ but have the digest ", digest(chunk).hex(),
                              ", which one of them was made to have; nothing was pulled"));
    }
    search.found[chunk.number] = chunk.place;
  }
}

void HeldChunks::note_sound(const Digest& digest, const Location& place) {
  // The latest, as in the index, since that is where neighbouring versions have it. A mappable one serves
  // all.
  Location& best = sound_[digest];
  if (best.zero() || place.offset % mappable_alignment == 0 || best.offset % mappable_alignment != 0)
    best = place;
}

void HeldChunks::add(const Plan& plan, const Proof& proof) {
  for (const Plan::NewSegment& segment : plan.segments) {
    for (std::size_t i = 0; i < segment.chunks.size(); ++i) {
      const SegmentChunk& chunk = segment.chunks[i];
      if (!proof.hashes.empty())
        hashes_.add({segment.id, chunk.offset}, chunk.length, proof.hashes[segment.numbers[i]]);
      verdicts_.add({segment.id, chunk.offset}, chunk.digest, chunk.length, true);
      note_sound(chunk.digest, {segment.id, chunk.offset});
    }
  }
  hashes_.save();
}

}  // namespace mstore
