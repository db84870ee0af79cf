#include "transfer/packing_list.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "model/description_format.hpp"
#include "tensor/memory.hpp"
#include "transfer_generated.h"

namespace mstore {

std::string PackingList::encode() const {
  std::vector<fb::ParcelPlace> records;
  records.reserve(places.size());
  for (const Place& place : places) records.emplace_back(place.position, place.parcel);
  const std::string catalog_bytes = catalog.encode();
  flatbuffers::FlatBufferBuilder out =
      builder_for({}, catalog_bytes.size() + parcels.size() * 16 + places.size() * 16);
  const auto catalog_vector = write_vector(out, catalog_bytes);
  const auto parcel_vector = write_vector<Digest>(out, parcels);
  const auto place_vector = write_vector<fb::ParcelPlace>(out, records);
  out.Finish(fb::CreatePackingList(out, catalog_vector, parcel_vector, place_vector));
  const Digest checksum = Digest::of(finished_bytes(out));
  return cat(text_of(std::as_bytes(std::span(&checksum, 1))), text_of(finished_bytes(out)));
}

PackingList PackingList::decode(std::string_view bytes) {
  const std::string origin = "the manifest in transit";
  const std::span<const std::byte> table = bytes_of(bytes.substr(std::min(bytes.size(), sizeof(Digest))));
  if (table.empty() || Digest::of(table) != load_unaligned<Digest>(bytes.data()))
    throw CorruptError(origin + " fails its hash on arrival; send the model again");
  const Buffer aligned = allocate(table.size(), true);
  std::ranges::copy(table, aligned.data);
  const auto& root = verified_root<fb::PackingList>({aligned.data, table.size()}, origin);

  const auto names = span_of<Digest>(root.parcels(), origin);
  PackingList list{Catalog::decode(text_of(span_of<std::byte>(root.catalog(), origin)), origin),
                   {names.begin(), names.end()}};
  for (const fb::ParcelPlace& place : span_of<fb::ParcelPlace>(root.places(), origin))
    list.places.push_back({place.position(), place.parcel()});
  const auto is_listed = [&](const Place& place) {
    return place.parcel < std::max<std::size_t>(names.size(), 1);
  };
  if (list.places.size() != list.catalog.digests.size() || !std::ranges::all_of(list.places, is_listed))
    list.catalog.description.damaged("its tables disagree");
  return list;
}

}  // namespace mstore
