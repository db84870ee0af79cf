#include "transfer/delivery.hpp"

#include <algorithm>
#include <map>

#include "base/text.hpp"
#include "store/commit.hpp"
#include "transfer/packing_list.hpp"
#include "transfer/transfer.hpp"

namespace mstore {
namespace {

/// Asks for each parcel once at most, and holds one at a time.
class Parcels final : public ChunkSource {
 public:
  Parcels(const PackingList& list, const Supply& supply, const std::string& destination)
      : list_(list), supply_(supply), destination_(destination) {}

  void fetch(std::span<const WantedChunk> wanted, ChunkReceiver& receiver) override {
    std::map<std::uint32_t, std::vector<std::size_t>> by_parcel;
    for (std::size_t i = 0; i < wanted.size(); ++i)
      by_parcel[list_.places[wanted[i].number].parcel].push_back(i);
    for (const auto& [parcel, inside] : by_parcel) {
      const Bytes bytes = parcel < list_.parcels.size() ? supply_(list_.parcels[parcel].hex()) : Bytes();
      std::vector<ArrivingChunk> chunks;
      for (const std::size_t i : inside) {
        const std::uint64_t position = std::min(list_.places[wanted[i].number].position, bytes.view().size());
        chunks.push_back({i, bytes_of(bytes.view().substr(position, wanted[i].length))});
      }
      receiver.take(chunks);
    }
  }

  std::string damage_to(const WantedChunk& chunk) const override {
    return cat("the chunk ", chunk.digest.hex(), " of model ", list_.catalog.id.hex(),
               " fails its hash on arrival at ", quote(destination_),
               ": it was damaged on the way, or written to while it was sent; send it again");
  }

 private:
  const PackingList& list_;
  const Supply& supply_;
  const std::string& destination_;
};

}  // namespace

void deliver(const Store& store, const std::string& name, const std::string& id, const Supply& supply) {
  check_name(name);
  const PackingList list = PackingList::decode(supply(std::string(PackingList::part)).view());
  if (list.catalog.id.hex() != id) {
    throw CorruptError(cat("the model ", quote(id), " was asked for, and ", list.catalog.id.hex(),
                           " arrived; send it again"));
  }
  const StoreDirectory destination(store.path());
  Transfer transfer(destination);
  Parcels parcels(list, supply, destination.root());
  const Transfer::Receipt receipt =
      transfer.receive(list.catalog, parcels, History::read(destination, name).newest_id());
  destination.context().report({"committing"});
  HistoryUpdate update(transfer.lock(), name);
  update.write(std::array{update.history().append(list.catalog.id, commit_time(), receipt.bytes_added)});
}

}  // namespace mstore
