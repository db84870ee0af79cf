#include "store/upkeep/gc.hpp"

#include <algorithm>
#include <cerrno>
#include <set>

#include "arena/budget.hpp"
#include "base/report.hpp"
#include "os/occupied.hpp"
#include "store/checkouts.hpp"
#include "store/chunk_hashes.hpp"
#include "store/index.hpp"
#include "store/locks.hpp"
#include "store/seal.hpp"
#include "store/upkeep/relocation.hpp"

namespace mstore {
namespace {

std::uint64_t size_of(const StoreDirectory& store, const std::string& path) {
  // An unfinished pull or download has holes.
  if (path.starts_with(store.tmp())) return os::occupied_bytes(path);
  return os::status(path).value_or(os::Status()).size;
}

std::uint64_t count_forced(const Moves& moves) {
  return static_cast<std::uint64_t>(
      std::ranges::count_if(moves, [](const auto& move) { return move.second.forced; }));
}

/// The wasteful segments, and the small ones once there are many. A few are left apart, since each can still
/// be freed whole.
std::set<Digest> segments_to_repack(const Census& census, std::uint64_t small_size,
                                    const std::set<Digest>& demanded = {}) {
  constexpr std::size_t fewest_joined = 32;
  std::set<Digest> chosen;
  std::vector<std::pair<std::uint64_t, Digest>> small;
  std::uint64_t total = 0;
  for (const auto& [id, tally] : census.segments) {
    if (!tally.readable || tally.live_bytes == 0) continue;
    if (tally.wasteful() || demanded.contains(id)) chosen.insert(id);
    if (tally.live_bytes < small_size) total += small.emplace_back(tally.live_bytes, id).first;
  }
  std::ranges::sort(small);
  for (; !small.empty() && !budget::worth_joining(small.back().first, total); small.pop_back())
    total -= small.back().first;
  if (small.size() < fewest_joined) return chosen;
  for (const auto& segment : small) chosen.insert(segment.second);
  return chosen;
}

/// Temporary files, and manifests that no version names.
std::vector<std::string> find_litter(const StoreDirectory& store, const Census& census, bool with_temporary) {
  std::vector<std::string> paths;
  for (const std::string& name : with_temporary ? os::list_directory(store.tmp()) : paths) {
    const std::string path = store.tmp() + "/" + name;
    if (!os::status(path).value_or(os::Status()).is_directory()) paths.push_back(path);
  }
  for (const Digest& id : store.manifest_ids()) {
    if (!census.models.contains(id)) paths.push_back(store.manifest(id));
  }
  return paths;
}

std::uint64_t sweep_checkouts(const StoreDirectory& store, const Census& census, bool dry_run) {
  return Checkouts(store.checkouts(), store.context())
      .sweep([&](const Digest& id) { return census.models.contains(id); }, dry_run);
}

/// Like a reader it takes no lock.
GcReport estimate(const StoreDirectory& store, std::uint64_t small_size, bool repack) {
  store.require_refs();
  Census census = Census::take(store);
  const Moves moves = plan_merges(store, census);
  std::set<Location> revived;
  for (const auto& [from, move] : moves) {
    const std::uint32_t length = census.live.at(from).length;
    census.segments.at(from.segment).live_bytes -= length;
    if (!census.live.contains(move.to) && revived.insert(move.to).second)
      census.segments.at(move.to.segment).live_bytes += length;
  }
  GcReport report{.freed_bytes = sweep_checkouts(store, census, true), .healed_chunks = count_forced(moves)};
  const bool tmp_is_litter = !os::list_directory(store.tmp()).empty() && !is_being_changed(store);
  const std::set<Digest> repacked = repack ? segments_to_repack(census, small_size) : std::set<Digest>();
  for (const std::string& path : find_litter(store, census, tmp_is_litter))
    report.freed_bytes += size_of(store, path);
  for (const auto& [id, tally] : census.segments) {
    if (tally.present && tally.live_bytes == 0) {
      report.freed_bytes += tally.file_size;
      ++report.removed_segments;
    } else if (repacked.contains(id)) {
      report.freed_bytes += tally.dead_bytes();
      ++report.repacked_segments;
    } else {
      report.dead_bytes += tally.dead_bytes();
    }
  }
  return report;
}

/// Each step is durable before the next relies on it, so that a power cut anywhere loses no version.
class Collector {
 public:
  Collector(const StoreDirectory& store, std::chrono::milliseconds wait, std::uint64_t small_size,
            const std::set<Digest>& also_repack)
      : store_(store), lock_(store, wait), small_size_(small_size), also_repack_(also_repack) {}

  GcReport run(bool may_repack) {
    // A writer may have been killed between a rename and its sync, and the old ref could then come back.
    store_.file_system().sync_directory(store_.refs());
    census_ = Census::take(store_);
    const Moves merges = plan_merges(store_, census_);
    for (const std::string& path : find_litter(store_, census_, true)) remove(path);
    // This also settles a manifest that a killed writer or gc replaced, whose old segments now look dead.
    store_.file_system().sync_directory(store_.manifests());
    remove_dead_segments(merges);
    report_.freed_bytes += sweep_checkouts(store_, census_, false);

    try {
      if (apply_moves(store_, census_, merges)) recount();
      report_.healed_chunks = count_forced(merges);
      if (may_repack) repack();
    } catch (const SystemError& error) {
      if (error.code() != ENOSPC && error.code() != EDQUOT) throw;
      report_warning("the disk is full, so gc stopped repacking; free some space and run it again");
      store_.file_system().sync_directory(store_.manifests());
      recount();
    }
    // So that what was reported as freed does not come back.
    store_.file_system().sync_directory(store_.arena());
    store_.file_system().sync_directory(store_.tmp());
    Index(store_).rebuild();
    ChunkHashes::sweep(store_);
    sweep_seals(store_);
    report_.dead_bytes = census_.dead_bytes();
    report_.freed_bytes -= std::min(report_.freed_bytes, written_);
    return report_;
  }

 private:
  void remove(const std::string& path) {
    lock_.require_intact();
    const std::uint64_t size = size_of(store_, path);
    store_.file_system().remove(path);
    report_.freed_bytes += size;
  }

  /// Spares those that `merges` is about to bring back to life.
  void remove_dead_segments(const Moves& merges) {
    std::set<Digest> wanted;
    for (const auto& move : merges) wanted.insert(move.second.to.segment);
    report_.removed_segments += std::erase_if(census_.segments, [&](const auto& segment) {
      const bool dead = segment.second.models.empty() && !wanted.contains(segment.first);
      if (dead) remove(store_.segment(segment.first));
      return dead;
    });
  }

  void recount() {
    census_ = {};
    census_ = Census::take(store_);
    remove_dead_segments({});
  }

  void repack() {
    std::map<Digest, std::vector<std::uint64_t>> offsets;
    const std::set<Digest> chosen = segments_to_repack(census_, small_size_, also_repack_);
    for (const auto& chunk : census_.live) {
      if (!chosen.contains(chunk.first.segment)) continue;
      offsets[chunk.first.segment].push_back(chunk.first.offset);
      to_copy_ += chunk.second.length;
    }
    while (!offsets.empty()) {
      decltype(offsets) batch;
      for (std::uint64_t bytes = 0; !offsets.empty(); batch.insert(offsets.extract(offsets.begin()))) {
        // Padding counts too, which keeps the new segment's offsets within 32 bits.
        const Census::Tally& tally = census_.segments.at(offsets.begin()->first);
        bytes +=
            std::min(tally.file_size, tally.live_bytes + offsets.begin()->second.size() * mappable_alignment);
        if (bytes > store_.context().segment_size() && !batch.empty()) break;
      }
      repack_batch(batch);
    }
  }

  void repack_batch(std::map<Digest, std::vector<std::uint64_t>>& batch) {
    const Digest fresh = Digest::random();
    SegmentWriter writer(fresh, store_.stage(store_.segment(fresh)));
    Moves moves;
    std::vector<Digest> emptied;
    for (auto& [id, offsets] : batch) {
      // In file order, so that runs stay runs.
      std::ranges::sort(offsets);
      if (copy_chunks(id, offsets, writer, moves)) emptied.push_back(id);
    }
    if (moves.empty()) return;
    WrittenSegment segment = writer.finish();
    segment.staged.sync();
    segment.staged.publish();
    written_ += segment.staged.file().status().size;
    apply_moves(store_, census_, moves);
    for (const auto& move : moves)
      census_.segments.at(move.first.segment).live_bytes -= census_.live.at(move.first).length;
    for (const Digest& id : emptied) {
      remove(store_.segment(id));
      census_.segments.erase(id);
      ++report_.repacked_segments;
    }
  }

  /// A damaged chunk stays where it is, with its segment: false says so.
  bool copy_chunks(const Digest& id, const std::vector<std::uint64_t>& offsets, SegmentWriter& writer,
                   Moves& moves) {
    const Segment segment = Segment::open(store_.segment(id), id);
    bool complete = true;
    for (const std::uint64_t offset : offsets) {
      const Census::Chunk& chunk = census_.live.at({id, offset});
      const std::span<std::byte> bytes = std::span(buffer_).first(chunk.length);
      if (segment.read_sound(offset, chunk.digest, bytes)) {
        const std::uint64_t alignment =
            chunk.mappable || chunk.length == chunk_size ? mappable_alignment : chunk_alignment;
        moves[{id, offset}] = {{writer.id(), writer.append(chunk.digest, bytes, alignment, false)}, true};
      } else {
        complete = false;
      }
      store_.context().report({"repacking", copied_ += chunk.length, to_copy_});
    }
    if (!complete) report_warning("gc found damaged chunks and left them in place; verify names the tensors");
    return complete;
  }

  const StoreDirectory& store_;
  const CollectLock lock_;
  const std::uint64_t small_size_;
  const std::set<Digest>& also_repack_;
  Census census_;
  GcReport report_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(chunk_size);
  std::uint64_t written_ = 0;
  std::uint64_t copied_ = 0;
  std::uint64_t to_copy_ = 0;
};

}  // namespace

GcReport collect_garbage(const StoreDirectory& store, const GcOptions& options, SmallSegments small,
                         const std::set<Digest>& also_repack) {
  if (!store.exists()) return {};
  const std::uint64_t small_size = small == SmallSegments::join ? store.context().segment_size() / 64 : 0;
  return options.dry_run ? estimate(store, small_size, options.repack)
                         : Collector(store, options.wait, small_size, also_repack).run(options.repack);
}

}  // namespace mstore
