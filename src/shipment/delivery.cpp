#include <algorithm>
#include <cstring>
#include <map>

#include "base/parallel.hpp"
#include "base/text.hpp"
#include "shipment/shipment.hpp"
#include "shipment/wire_manifest.hpp"
#include "store/transaction.hpp"

namespace mstore {
namespace {

constexpr std::uint64_t slice_size = 8 * chunk_size;
/// A slice may run one chunk over.
constexpr std::uint64_t batch_capacity = slice_size + chunk_size;

}  // namespace

struct IncomingChunk {
  ChunkRecord record;
  std::span<std::byte> out;
  bool filled = false;
};

class Delivery::State {
 public:
  State(const Store& store, const std::string& name, std::string_view manifest)
      : manifest_(wire::decode(manifest)),
        store_(store.path()),
        scratch_(os::Mapping::anonymous(batch_capacity, true)),
        transaction_(std::in_place, store_, name, CommitOptions()),
        index_(store_) {}

  std::string advance() {
    while (transaction_) {
      const auto lacking = std::ranges::find(chunks_, false, &IncomingChunk::filled);
      if (lacking != chunks_.end()) return manifest_.segments()[wanted_ = lacking->record.segment].hex();
      // A transaction that has failed must not be written to again.
      try {
        transaction_->write(slices_);
        if (!start_batch()) {
          transaction_->commit(manifest_.description());
          transaction_.reset();
        }
      } catch (...) {
        transaction_.reset();
        failed_ = true;
        throw;
      }
      fill_from_parcel();
      fill_from_store();
    }
    if (failed_) throw ArgumentError("this delivery has failed; start another");
    return "";
  }

  void offer(Bytes parcel) {
    parcel_ = std::move(parcel);
    held_ = wanted_;
    fill_from_parcel();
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

  Manifest manifest_;
  StoreDirectory store_;
  std::shared_ptr<os::Mapping> scratch_;
  /// Empty once it has committed or failed.
  std::optional<Transaction> transaction_;
  Index index_;
  bool failed_ = false;

  /// Where the next batch starts.
  std::size_t storage_ = 0;
  std::uint64_t position_ = 0;
  std::vector<StorageData> slices_;
  std::vector<IncomingChunk> chunks_;

  Bytes parcel_;
  std::uint16_t held_ = zero_segment;
  std::uint16_t wanted_ = zero_segment;
};

Delivery::Delivery(const Store& store, const std::string& name, std::string_view manifest) {
  check_commit(name, {});
  state_ = std::make_unique<State>(store, name, manifest);
}

Delivery::~Delivery() = default;

std::string Delivery::advance() {
  return state_->advance();
}

void Delivery::offer(Bytes parcel) {
  state_->offer(std::move(parcel));
}

}  // namespace mstore
