#include "transfer/chunk_sender.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "base/threads.hpp"
#include "remote/routes.hpp"
#include "store/seal.hpp"
#include "tensor/memory.hpp"

namespace mstore {
namespace {

using remote::Piece;

constexpr std::size_t most_batched_chunks = 8192;

struct Outgoing {
  std::size_t number = 0;
  std::uint32_t storage = 0;
  std::uint64_t index = 0;
  ChunkRecord record;
  /// The call's progress has yet to advance by it.
  bool expected = false;
  std::span<std::byte> raw;
  bool is_read = false;

  /// Of its route from nothing, if the remote has one.
  std::optional<std::uint64_t> held_cost;
  std::optional<ChunkRecord> base;
  Sha256 base_hash;

  /// The best coding; and the best without a base, where a chain of deltas must start again.
  std::span<std::byte> best_bytes;
  coding::Coded best;
  bool sends_best = false;
  bool sends_alone = false;
  std::unique_ptr<std::byte[]> alone_bytes;
  coding::Coded alone;
};

class ChunkSender {
 public:
  ChunkSender(Outlet& outlet, SampledModel& model)
      : outlet_(outlet), context_(outlet.call.context()), sampled_(model), model_(model.model()) {}

  SentModel run(const std::function<std::optional<BaseModel>(bool)>& choose_base) {
    const std::uint64_t unknown = look_up();
    outlet_.call.expect(unknown);
    outlet_.packs.expect(unknown);
    if (outlet_.compress) base_ = choose_base(unknown > 0);
    if (base_) pairing_.emplace(sampled_, sampled_base_.emplace(base_->model));

    // The first batches are short, so that the link is soon busy.
    const std::uint64_t longest = std::clamp<std::uint64_t>(8 * thread_count(), 16, 48) << 20;
    std::uint64_t limit = 8 << 20;
    std::vector<Outgoing> batch;
    std::uint64_t bytes = 0;
    model_.manifest().for_each_chunk(
        [&, number = std::size_t{0}](std::uint32_t storage, const ChunkRecord& chunk) mutable {
          if (!is_zero(chunk)) {
            const std::uint64_t index = number - model_.description().storages[storage].first_chunk();
            batch.push_back({number, storage, index, chunk, expected_[number]});
            bytes += round_up(chunk.length, chunk_alignment);
          }
          ++number;
          if (bytes < limit && batch.size() < most_batched_chunks) return;
          send(batch, std::exchange(bytes, 0));
          limit = std::min(2 * limit, longest);
        });
    send(batch, bytes);
    sent_.tally.logical_bytes = model_.description().logical_bytes();
    return std::move(sent_);
  }

 private:
  static bool is_zero(const ChunkRecord& chunk) {
    return chunk.zero() && is_zero_chunk(chunk.digest, chunk.length);
  }

  std::optional<remote::Route> route_to(const Sha256& hash, std::uint32_t length) const {
    return remote::cheapest_route(outlet_.holdings, hash, length);
  }

  /// Takes the hashes that the store remembers. Returns the bytes that may have to be sent.
  std::uint64_t look_up() {
    std::uint64_t unknown = 0;
    model_.manifest().for_each_chunk([&](std::uint32_t, const ChunkRecord& chunk) {
      const std::optional<Sha256> hash =
          is_zero(chunk) ? zero_hash : outlet_.hashes.find(model_.manifest().location(chunk), chunk.length);
      sent_.hashes.push_back(hash.value_or(Sha256()));
      expected_.push_back(!is_zero(chunk) && (!hash || outlet_.holdings.find(*hash, chunk.length).empty()));
      if (expected_.size() % 4096 == 0) outlet_.call.report();
      if (expected_.back()) unknown += chunk.length;
    });
    return unknown;
  }

  void send(std::vector<Outgoing>& batch, std::uint64_t bytes) {
    if (memory_.size < 2 * bytes)
      memory_ = allocate(2 * (bytes + (bytes > chunk_size ? chunk_size : 0)), true);
    std::byte* next = memory_.data;
    for (Outgoing& chunk : batch) {
      chunk.raw = {next, chunk.record.length};
      chunk.best_bytes = {next + bytes, chunk.record.length};
      next += round_up(chunk.record.length, chunk_alignment);
    }
    for_each(batch, [&](const Outgoing& chunk) { return hash_of(chunk) == Sha256(); }, &ChunkSender::hash);
    choose(batch);
    for_each(batch, [](const Outgoing& chunk) { return chunk.sends_best; }, &ChunkSender::code_best);
    for (Outgoing& chunk : batch) bound_chain(chunk);
    for_each(batch, [](const Outgoing& chunk) { return chunk.sends_alone; }, &ChunkSender::code_alone);
    // Apart, since a host takes either the one kind or the other.
    for (Outgoing& chunk : batch) {
      if (chunk.sends_alone) hand_over(chunk, chunk.alone, chunk.alone_bytes.get());
    }
    for (Outgoing& chunk : batch) {
      if (chunk.sends_best) hand_over(chunk, chunk.best, chunk.best_bytes.data());
      if (chunk.sends_alone || chunk.sends_best) sent_.tally.raw_bytes += chunk.record.length;
      if (chunk.expected) outlet_.call.advance(chunk.record.length);
    }
    batch.clear();
    outlet_.call.report();
    outlet_.on_pause();
  }

  template <typename Wanted>
  void for_each(std::vector<Outgoing>& batch, const Wanted& is_wanted, void (ChunkSender::*work)(Outgoing&)) {
    std::vector<Outgoing*> wanted;
    std::uint64_t bytes = 0;
    for (Outgoing& chunk : batch) {
      if (is_wanted(chunk)) bytes += wanted.emplace_back(&chunk)->record.length;
    }
    context_.parallel_for(wanted.size(), bytes, [&](std::size_t i) { (this->*work)(*wanted[i]); });
  }

  const Sha256& hash_of(const Outgoing& chunk) const { return sent_.hashes[chunk.number]; }

  void read(Outgoing& chunk) const {
    if (!std::exchange(chunk.is_read, true)) read_chunk(model_, chunk.record, chunk.raw);
  }

  void hash(Outgoing& chunk) {
    read(chunk);
    sent_.hashes[chunk.number] = Sha256::of(chunk.raw);
    outlet_.hashes.add(model_.manifest().location(chunk.record), chunk.record.length, hash_of(chunk));
  }

  std::optional<ChunkRecord> base_of(const Outgoing& chunk) {
    if (!pairing_ || chunk.record.length < shortest_coded) return {};
    if (paired_storage_ != chunk.storage) match_ = pairing_->match(*(paired_storage_ = chunk.storage));
    if (!match_) return {};
    const fb::Storage& storage = base_->model->description().storage(match_->storage);
    if (chunk.index >= chunk_count(storage.size())) return {};
    const ChunkRecord base = base_->model->chunk(storage, chunk.index);
    if (base.zero() || base.length != chunk.record.length || base.digest == chunk.record.digest) return {};
    return base;
  }

  /// Decides which chunks to code, and against what.
  void choose(std::vector<Outgoing>& batch) {
    for (Outgoing& chunk : batch) {
      // A repeat costs a host nothing.
      if (!seen_.insert(hash_of(chunk)).second) {
        chunk.held_cost = 0;
        continue;
      }
      if (const std::optional<remote::Route> route = route_to(hash_of(chunk), chunk.record.length))
        chunk.held_cost = route->pieces.size() > 1
                              ? route->cost
                              : std::min<std::uint64_t>(route->cost, chunk.record.length);
      if (chunk.held_cost && !(base_ && base_->is_previous)) continue;
      if (chunk.held_cost && base_digests().contains(chunk.record.digest)) continue;
      chunk.base = base_of(chunk);
      // The remote has it, but perhaps not as a delta on what followers hold.
      const auto is_on_base = [&](const Piece& piece) {
        return piece.is_delta() && piece.base.digest == chunk.base->digest;
      };
      chunk.sends_best =
          !chunk.held_cost ||
          (chunk.base &&
           std::ranges::none_of(outlet_.holdings.find(hash_of(chunk), chunk.record.length), is_on_base));
    }
  }

  const std::unordered_set<Digest>& base_digests() {
    const std::span<const Digest> digests = base_->model->manifest().digests();
    if (base_digests_.empty()) base_digests_.insert(digests.begin(), digests.end());
    return base_digests_;
  }

  coding::Coded code(const Outgoing& chunk, std::span<const std::byte> base, std::span<std::byte> out) const {
    if (!outlet_.compress || chunk.record.length < shortest_coded) return {};
    return coding::encode(sampled_.dtype(chunk.storage), chunk.raw, base, out);
  }

  void code_best(Outgoing& chunk) {
    read(chunk);
    std::unique_ptr<std::byte[]> memory;
    std::span<std::byte> base;
    if (const std::optional<ChunkRecord>& record = chunk.base) {
      memory = std::make_unique_for_overwrite<std::byte[]>(record->length);
      base = {memory.get(), record->length};
      // A damaged base only costs the delta.
      if (!base_->model->segments()[record->segment].read_sound(record->offset, record->digest, base))
        base = {};
    }
    chunk.best = code(chunk, base, chunk.best_bytes);
    if (chunk.best.form != coding::Form::delta) return;
    const Location place = base_->model->manifest().location(*chunk.base);
    const std::optional<Sha256> known = outlet_.hashes.find(place, chunk.record.length);
    chunk.base_hash = known ? *known : Sha256::of(base);
    outlet_.hashes.add(place, chunk.record.length, chunk.base_hash);
  }

  /// Keeps chains short, and what a new host fetches within its allowance at every point of the model.
  void bound_chain(Outgoing& chunk) {
    const std::uint32_t length = chunk.record.length;
    const bool is_delta = chunk.best.form == coding::Form::delta;
    std::optional<std::uint64_t> cost = chunk.held_cost;
    if (chunk.held_cost) {
      chunk.sends_best = is_delta && 2 * (chunk.best.size + remote::piece_overhead) < *chunk.held_cost;
      if (*chunk.held_cost == 0) return;
    } else if (!is_delta) {
      cost = chunk.best.form == coding::Form::raw ? length : chunk.best.size;
    } else if (const auto route = route_to(chunk.base_hash, length);
               route && route->pieces.size() < remote::deepest_route) {
      cost = route->cost + chunk.best.size + remote::piece_overhead;
    }
    if (!cost || *cost > 2 * std::uint64_t{length} ||
        static_cast<std::int64_t>(*cost) > spare_ + cold_allowance(length)) {
      chunk.sends_alone = true;
      chunk.sends_best &= base_ && base_->is_previous;
      cost = length;
    }
    spare_ += cold_allowance(length) - static_cast<std::int64_t>(*cost);
  }

  void code_alone(Outgoing& chunk) {
    read(chunk);
    chunk.alone_bytes = std::make_unique_for_overwrite<std::byte[]>(chunk.record.length);
    chunk.alone = code(chunk, {}, {chunk.alone_bytes.get(), chunk.record.length});
    const std::size_t size = chunk.alone.form == coding::Form::raw ? chunk.record.length : chunk.alone.size;
    chunk.sends_best &= chunk.best.size < size / 10 * 9;
  }

  void hand_over(Outgoing& chunk, const coding::Coded& coded, const std::byte* coded_bytes) {
    const bool is_raw = coded.form == coding::Form::raw;
    const std::span bytes(is_raw ? chunk.raw.data() : coded_bytes, is_raw ? chunk.raw.size() : coded.size);
    Piece piece{hash_of(chunk), chunk.record.length, coded.form};
    piece.checksum = (is_raw ? chunk.record.digest : Digest::of(bytes)).low;
    if (piece.is_delta() && chunk.base) {
      piece.base = {chunk.base_hash, chunk.base->digest};
      sent_.tally.base = base_->ref;
    }
    const std::uint64_t progress = std::exchange(chunk.expected, false) ? chunk.record.length : 0;
    outlet_.holdings.add(outlet_.packs.add(piece, bytes, progress));
    sent_.tally.moved_bytes += bytes.size();
  }

  Outlet& outlet_;
  const Context& context_;
  SampledModel& sampled_;
  const StoredModel& model_;
  SentModel sent_;
  std::vector<bool> expected_;
  std::unordered_set<Sha256> seen_;
  Buffer memory_;
  /// What the chunks so far have left of their allowances.
  std::int64_t spare_ = 0;

  std::optional<BaseModel> base_;
  std::optional<SampledModel> sampled_base_;
  std::unordered_set<Digest> base_digests_;
  std::optional<Pairing> pairing_;
  std::optional<std::uint32_t> paired_storage_;
  std::optional<Pairing::Match> match_;
};

}  // namespace

void hash_ahead(const StoredModel& model, ChunkHashes& hashes) {
  const std::vector<ChunkShape> shapes = model.manifest().catalog().shapes();
  std::vector<std::byte> bytes;
  for (std::uint64_t i = 0, done = 0; i < shapes.size() && done < (24 << 20); done += shapes[i++].length()) {
    const ChunkRecord chunk = model.chunk(i, shapes[i]);
    const Location place = model.manifest().location(chunk);
    if (chunk.zero() || hashes.find(place, chunk.length)) continue;
    bytes.resize(chunk.length);
    read_chunk(model, chunk, bytes);
    hashes.add(place, chunk.length, Sha256::of(bytes));
  }
}

SentModel send_chunks(Outlet& outlet, SampledModel& model,
                      const std::function<std::optional<BaseModel>(bool)>& choose_base) {
  return ChunkSender(outlet, model).run(choose_base);
}

}  // namespace mstore
