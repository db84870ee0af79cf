#include "transfer/shipment.hpp"

#include <map>
#include <unordered_map>

#include "base/parallel.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "model/description_builder.hpp"
#include "model/source.hpp"
#include "tensor/memory.hpp"
#include "transfer/packing_list.hpp"

namespace mstore {
namespace {

/// Large enough to hide a transport's cost for each message, and small enough to hold while it is stored.
constexpr std::uint64_t parcel_size = 24 << 20;
/// A parcel is kept while this share of it is in use, which bounds what a new host fetches in vain.
constexpr std::uint64_t most_bytes_per_used_byte = 3;

}  // namespace

struct OutgoingChunk {
  std::size_t storage = 0;
  std::uint64_t offset = 0;
  std::size_t length = 0;
  /// In its parcel.
  std::uint64_t position = 0;
};

struct Shipment::State {
  struct Place {
    Digest parcel;
    std::uint64_t position = 0;
  };
  struct Parcel {
    std::uint64_t size = 0;
    /// Empty for a parcel of an earlier shipment.
    std::vector<OutgoingChunk> chunks;
  };

  std::vector<OutgoingChunk> cut() const {
    std::vector<OutgoingChunk> chunks;
    for (std::size_t storage = 0; storage < storages.size(); ++storage) {
      const std::uint64_t size = storages[storage].size;
      for (std::uint64_t i = 0; i < chunk_count(size); ++i)
        chunks.push_back({storage, i * chunk_size, chunk_length(size, i)});
    }
    return chunks;
  }

  std::vector<Digest> hash(const std::vector<OutgoingChunk>& chunks) const {
    std::uint64_t total = 0;
    for (const StorageData& storage : storages) total += storage.size;
    std::vector<Digest> digests(chunks.size());
    parallel_for(chunks.size(), total, [&](std::size_t i) {
      const OutgoingChunk& chunk = chunks[i];
      const StorageData& storage = storages[chunk.storage];
      std::vector<std::byte> scratch(storage.reader ? chunk.length : 0);
      if (storage.reader) storage.read(chunk.offset, scratch);
      digests[i] =
          Digest::of({storage.reader ? scratch.data() : storage.address + chunk.offset, chunk.length});
      report_progress({"hashing", total / chunks.size() * i, total});
    });
    return digests;
  }

  void inherit(const State& previous, const std::vector<OutgoingChunk>& chunks,
               std::span<const Digest> digests) {
    std::map<Digest, std::uint64_t> used;
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      const auto old = previous.places.find(digests[i]);
      if (old != previous.places.end() && places.insert(*old).second)
        used[old->second.parcel] += chunks[i].length;
    }
    for (const auto& [name, bytes] : used) {
      const std::uint64_t size = previous.parcels.at(name).size;
      if (bytes * most_bytes_per_used_byte >= size) parcels[name].size = size;
    }
    std::erase_if(places, [&](const auto& place) { return !parcels.contains(place.second.parcel); });
  }

  void plan(const Description& description, std::optional<std::span<const Digest>> known,
            const Shipment* previous) {
    const std::vector<OutgoingChunk> chunks = cut();
    const std::vector<Digest> digests = known ? std::vector(known->begin(), known->end()) : hash(chunks);
    if (digests.size() != chunks.size()) description.damaged("its tables disagree");
    if (previous != nullptr) inherit(*previous->state_, chunks, digests);

    PackingList list{Catalog::of(description, digests)};
    std::unordered_map<Digest, std::uint32_t> numbers;
    Parcel* open = nullptr;
    Digest open_name;
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      if (is_zero_chunk(digests[i], chunks[i].length)) {
        list.places.emplace_back();
        continue;
      }
      const auto [place, fresh] = places.try_emplace(digests[i]);
      if (fresh) {
        if (open == nullptr || open->size >= parcel_size) open = &parcels[open_name = Digest::random()];
        place->second = {open_name, open->size};
        open->chunks.emplace_back(chunks[i]).position = open->size;
        open->size += chunks[i].length;
      }
      const auto [number, first] = numbers.try_emplace(place->second.parcel, list.parcels.size());
      if (first) list.parcels.push_back(place->second.parcel);
      list.places.push_back({place->second.position, number->second});
    }
    id = list.catalog.id;
    manifest = list.encode();
    order = std::move(list.parcels);
  }

  /// One of these keeps the storages alive.
  Value tree;
  std::shared_ptr<Source> source;
  std::vector<StorageData> storages;

  Digest id;
  std::string manifest;
  std::unordered_map<Digest, Place> places;
  std::map<Digest, Parcel> parcels;
  std::vector<Digest> order;
};

Shipment::Shipment(Value tree, const Shipment* previous) : state_(std::make_unique<State>()) {
  state_->tree = std::move(tree);
  DescriptionBuilder builder{Attachments()};
  state_->storages = builder.set_root(state_->tree);
  builder.finish();
  state_->plan(builder.description(), std::nullopt, previous);
}

Shipment::Shipment(const Model& model, const Shipment* previous) : state_(std::make_unique<State>()) {
  const Source& source = *(state_->source = ModelAccess::source(model));
  for (std::uint32_t i = 0; i < source.description().storages.size(); ++i)
    state_->storages.push_back(source.data(i));
  state_->plan(source.description(), source.digests(), previous);
}

Shipment::~Shipment() = default;

std::string Shipment::id() const {
  return state_->id.hex();
}

std::vector<std::string> Shipment::parcels() const {
  std::vector<std::string> names;
  names.reserve(state_->order.size());
  for (const Digest& name : state_->order) names.push_back(name.hex());
  return names;
}

Bytes Shipment::pack(const std::string& part) const {
  if (part == PackingList::part) return Bytes(state_->manifest);
  const auto found = state_->parcels.find(Digest::parse(part).value_or(Digest()));
  if (found == state_->parcels.end() || found->second.chunks.empty())
    throw ArgumentError(cat("this shipment has no parcel ", quote(part), " to pack"));
  const std::vector<OutgoingChunk>& chunks = found->second.chunks;
  const Buffer packed = allocate(found->second.size, true);
  parallel_for(chunks.size(), packed.size, [&](std::size_t i) {
    const OutgoingChunk& chunk = chunks[i];
    state_->storages[chunk.storage].read(chunk.offset, {packed.data + chunk.position, chunk.length});
  });
  return {text_of({packed.data, packed.size}), packed.owner};
}

void Shipment::release() {
  for (auto& parcel : state_->parcels) parcel.second.chunks = {};
  state_->storages = {};
  state_->tree = {};
  state_->source = nullptr;
}

}  // namespace mstore
