#include "transfer/delivery.hpp"

#include <cstring>
#include <map>

#include "base/parallel.hpp"
#include "base/text.hpp"
#include "store/transaction.hpp"
#include "transfer/wire_manifest.hpp"

namespace mstore {
namespace {

constexpr std::uint64_t slice_size = 8 * chunk_size;
/// A slice may run one chunk over.
constexpr std::uint64_t batch_capacity = slice_size + chunk_size;

struct IncomingChunk {
  ChunkRecord record;
  std::span<std::byte> out;
  bool filled = false;
};

class Delivery {
 public:
  Delivery(const Store& store, const std::string& name, const Supply& supply)
      : supply_(supply),
        manifest_(wire::decode(supply(std::string(wire::manifest_part)).view())),
        store_(store.path()),
        scratch_(os::Mapping::anonymous(batch_capacity, true)),
        transaction_(store_, name, {}),
        index_(store_) {}

  void run() {
    while (start_batch()) {
      fill_from_parcel();
      fill_from_store();
      for (const IncomingChunk& chunk : chunks_) {
        if (!chunk.filled) fetch(chunk.record.segment);
      }
      transaction_.write(slices_);
    }
    transaction_.commit(manifest_.description());
  }

 private:
  /// Lays the next storages out in the scratch memory. A long one goes in slices, each longer than a
  /// chunk, so that the writer aligns them as it would the whole.
  bool start_batch() {
    const Description& description = manifest_.description();
    slices_.clear();
    chunks_.clear();
    for (std::uint64_t used = 0; storage_ < description.storages.size();) {
      const fb::Storage& storage = description.storage(storage_);
      const std::uint64_t left = storage.size() - position_;
      const std::uint64_t length = left <= batch_capacity ? left : slice_size;
      if (used + length > batch_capacity) break;
      std::byte* const start = scratch_->data() + used;
      slices_.push_back({length, start, nullptr});
      for (std::uint64_t done = 0; done < length; done += chunk_size) {
        const ChunkRecord record = manifest_.chunk(storage, (position_ + done) / chunk_size);
        chunks_.push_back({record, {start + done, record.length}, record.zero()});
        if (record.zero()) std::memset(start + done, 0, record.length);
      }
      used += length;
      position_ = length == left ? 0 : position_ + length;
      if (position_ == 0) ++storage_;
    }
    return !slices_.empty();
  }

  void fetch(std::uint16_t parcel) {
    parcel_ = {};
    parcel_ = supply_(manifest_.segments()[parcel].hex());
    held_ = parcel;
    fill_from_parcel();
  }

  void fill_from_parcel() {
    std::vector<IncomingChunk*> inside;
    std::uint64_t total = 0;
    for (IncomingChunk& chunk : chunks_) {
      if (!chunk.filled && chunk.record.segment == held_) total += inside.emplace_back(&chunk)->out.size();
    }
    const std::span<const std::byte> bytes = bytes_of(parcel_.view());
    parallel_for(inside.size(), total, [&](std::size_t i) {
      IncomingChunk& chunk = *inside[i];
      const std::uint64_t position = wire::position_of(chunk.record.offset);
      if (fits(position, chunk.out.size(), bytes.size())) {
        std::memcpy(chunk.out.data(), bytes.data() + position, chunk.out.size());
        chunk.filled = Digest::of(chunk.out) == chunk.record.digest;
      }
      if (chunk.filled) return;
      throw CorruptError(cat("the chunk ", chunk.record.digest.hex(), " of model ", manifest_.id().hex(),
                             " fails its hash on arrival at ", quote(store_.root()),
                             ": it was damaged on the way, or written to while it was sent; send it again"));
    });
  }

  void fill_from_store() {
    std::vector<IncomingChunk*> lacking;
    std::vector<Digest> digests;
    for (IncomingChunk& chunk : chunks_) {
      if (!chunk.filled) digests.push_back(lacking.emplace_back(&chunk)->record.digest);
    }
    if (lacking.empty()) return;
    const std::vector<std::optional<Location>> hints = index_.find(digests);
    // By segment, so that one is open at a time.
    std::map<Digest, std::vector<std::pair<std::uint64_t, IncomingChunk*>>> stored;
    for (std::size_t i = 0; i < hints.size(); ++i) {
      if (const auto& hint = hints[i]) stored[hint->segment].emplace_back(hint->offset, lacking[i]);
    }
    for (const auto& [id, chunks] : stored) {
      const Segment segment = Segment::try_open(store_.segment(id), id);
      for (const auto& [offset, chunk] : chunks) {
        chunk->filled = segment.holds(offset, chunk->out.size()) &&
                        segment.read_sound(offset, chunk->record.digest, chunk->out);
      }
    }
  }

  const Supply& supply_;
  Manifest manifest_;
  StoreDirectory store_;
  std::shared_ptr<os::Mapping> scratch_;
  Transaction transaction_;
  Index index_;

  /// Where the next batch starts.
  std::size_t storage_ = 0;
  std::uint64_t position_ = 0;
  std::vector<StorageData> slices_;
  std::vector<IncomingChunk> chunks_;

  Bytes parcel_;
  std::uint16_t held_ = zero_segment;
};

}  // namespace

void deliver(const Store& store, const std::string& name, const Supply& supply) {
  check_commit(name, {});
  Delivery(store, name, supply).run();
}

}  // namespace mstore
