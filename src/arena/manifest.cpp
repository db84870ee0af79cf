#include "arena/manifest.hpp"

#include <algorithm>
#include <unordered_map>

#include "arena_generated.h"
#include "base/text.hpp"

namespace mstore {

Manifest::Manifest(const os::File& file, const Header& header, bool may_map) : table_(file, header, may_map) {
  const auto& root = table_.root<fb::Manifest>();
  segments_ = span_of<Digest>(root.segments(), file.path());
  chunk_segments_ = span_of<std::uint16_t>(root.chunk_segments(), file.path());
  chunk_offsets_ = span_of<std::uint64_t>(root.chunk_offsets(), file.path());
  segment_count_ = std::ranges::equal(header.magic, magic::model_file) ? 1 : segments_.size();
  catalog_.digests = span_of<Digest>(root.chunk_digests(), file.path());
  catalog_.description = read_description(*root.model(), digests().size(), file.path());
  if (root.id() == nullptr || chunk_segments_.size() != digests().size() ||
      chunk_offsets_.size() != digests().size()) {
    description().damaged("its tables disagree");
  }
  catalog_.id = load_unaligned<Digest>(root.id());
}

ChunkRecord Manifest::chunk(std::uint64_t number, const ChunkShape& shape) const {
  const ChunkRecord record{digests()[number], chunk_segments_[number], chunk_offsets_[number], shape.length(),
                           shape.storage_size > chunk_size};
  const bool sound = record.zero() ? record.length == chunk_size
                                   : record.segment < segment_count_ && record.offset >= header_size &&
                                         record.offset % alignment_for(shape.storage_size) == 0;
  if (!sound) description().damaged(cat("chunk ", number, " has an impossible place"));
  return record;
}

Placement Manifest::placement() const {
  Placement places;
  places.reserve(digests().size());
  for_each_chunk([&](std::uint32_t, const ChunkRecord& record) { places.push_back(location(record)); });
  if (places.size() != digests().size()) description().damaged("its tables disagree");
  return places;
}

flatbuffers::FlatBufferBuilder encode_manifest(const Catalog& catalog, const Placement& placement) {
  std::vector<Digest> segments;
  std::unordered_map<Digest, std::size_t> numbers;
  std::vector<std::uint16_t> chunk_segments;
  std::vector<std::uint64_t> chunk_offsets;
  chunk_segments.reserve(placement.size());
  chunk_offsets.reserve(placement.size());
  std::size_t number = 0;
  for (const Location& place : placement) {
    if (!place.zero() && (segments.empty() || segments[number] != place.segment)) {
      number = numbers.try_emplace(place.segment, segments.size()).first->second;
      if (number == zero_segment) throw UnsupportedError("the model is too large for one manifest; split it");
      if (number == segments.size()) segments.push_back(place.segment);
    }
    chunk_segments.push_back(place.zero() ? zero_segment : static_cast<std::uint16_t>(number));
    chunk_offsets.push_back(place.offset);
  }
  std::erase(segments, Digest());

  flatbuffers::FlatBufferBuilder out =
      builder_for(catalog.description, segments.size() * 16 + placement.size() * 26);
  const auto model = write_description(out, catalog.description);
  const auto offsets = write_vector<std::uint64_t>(out, chunk_offsets);
  const auto segment_numbers = write_vector<std::uint16_t>(out, chunk_segments);
  const auto digests = write_vector(out, catalog.digests);
  const auto segment_ids = write_vector<Digest>(out, segments);
  const fb::Digest id = to_schema(catalog.id);
  out.Finish(fb::CreateManifest(out, &id, model, segment_ids, digests, segment_numbers, offsets));
  return out;
}

}  // namespace mstore
