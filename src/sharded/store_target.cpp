#include "sharded/target.hpp"
#include "store/transaction.hpp"

namespace mstore::sharded {
namespace {

class StoreTarget final : public Target {
 public:
  explicit StoreTarget(const std::string& path) : store_(path) {}

  Allowance allowance(std::uint64_t bytes) const override {
    return Allowance::of_store(bytes, store_.context().environment());
  }

  std::string open(const std::string& name, const CommitOptions& options, std::size_t chunks) override {
    transaction_.emplace(lock_.emplace(store_), name, options);
    placed_.shapes.resize(chunks);
    placed_.digests.resize(chunks);
    placed_.places.resize(chunks);
    // A rank that sees this file sees the same store.
    const std::string path = mark_.emplace(store_.stage(store_.tmp() + "/ranks")).file().path();
    return path.substr(store_.root().size());
  }

  void join(std::string_view briefing, std::uint64_t /*bytes*/) override {
    if (!os::status(cat(store_.root(), briefing))) {
      throw ArgumentError(cat(quote(store_.root()), " is not the store that rank 0 saves to; ",
                              "use a folder that all ranks share, or a Remote"));
    }
    ingest_.emplace(store_);
  }

  void store(std::span<const StorageData> chunks, std::span<const DType> /*dtypes*/) override {
    try {
      ingest_->write(chunks);
    } catch (...) {
      // It may still be writing from their memory.
      ingest_.reset();
      throw;
    }
  }

  void report(WireWriter& out) override {
    const PlacedChunks& placed = ingest_->hand_over();
    out.put(ingest_->bytes_added());
    out.put_list(placed.shapes);
    out.put_list(placed.digests);
    out.put_list(placed.places);
    ingest_.reset();
  }

  void take_report(std::span<const std::uint32_t> numbers, WireReader& in) override {
    bytes_added_ += in.get<std::uint64_t>();
    const PlacedChunks placed{in.get_list<ChunkShape>(), in.get_list<Digest>(), in.get_list<Location>()};
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      placed_.shapes[numbers[i]] = placed.shapes.at(i);
      placed_.digests[numbers[i]] = placed.digests.at(i);
      placed_.places[numbers[i]] = placed.places.at(i);
    }
  }

  std::optional<Version> commit(const Description& description) override {
    mark_.reset();
    transaction_->ingest().adopt(placed_, bytes_added_);
    Version version = transaction_->commit(description);
    transaction_.reset();
    lock_.reset();
    return version;
  }

 private:
  const StoreDirectory store_;
  // The coordinator's.
  std::optional<ChangeLock> lock_;
  std::optional<Transaction> transaction_;
  std::optional<os::StagedFile> mark_;
  PlacedChunks placed_;
  std::uint64_t bytes_added_ = 0;
  /// For this rank's own chunks.
  std::optional<Ingest> ingest_;
};

}  // namespace

std::unique_ptr<Target> store_target(const std::string& path) {
  return std::make_unique<StoreTarget>(path);
}

}  // namespace mstore::sharded
