#include "arena/manifest.hpp"

#include <algorithm>

#include "arena_generated.h"
#include "base/text.hpp"
#include "mstore/limits.hpp"

namespace mstore {

Digest zero_digest() {
  static const Digest digest = Digest::of(os::Mapping::anonymous(chunk_size, true)->bytes());
  return digest;
}

void Placement::add(const Digest& digest, const Location& location) {
  std::size_t segment = chunk_segments.empty() ? 0 : chunk_segments.back();
  if (segment >= segments.size() || segments[segment] != location.segment) {
    segment = static_cast<std::size_t>(std::ranges::find(segments, location.segment) - segments.begin());
    if (segment == zero_segment) throw UnsupportedError("the model is too large for one manifest; split it");
    if (segment == segments.size()) segments.push_back(location.segment);
  }
  chunk_digests.push_back(digest);
  chunk_segments.push_back(static_cast<std::uint16_t>(segment));
  chunk_offsets.push_back(location.offset);
}

void Placement::add_zero() {
  chunk_digests.push_back(zero_digest());
  chunk_segments.push_back(zero_segment);
  chunk_offsets.push_back(0);
}

Manifest::Manifest(const os::File& file, const Header& header, bool may_map) : table_(file, header, may_map) {
  const auto& root = table_.root<fb::Manifest>();
  const fb::Model& model = *root.model();
  segments_ = table_.span<Digest>(root.segments());
  digests_ = table_.span<Digest>(root.chunk_digests());
  chunk_segments_ = table_.span<std::uint16_t>(root.chunk_segments());
  chunk_offsets_ = table_.span<std::uint64_t>(root.chunk_offsets());
  segment_count_ = std::ranges::equal(header.magic, magic::model_file) ? 1 : segments_.size();
  description_ = {{.tree = table_.span<fb::Node>(model.tree()),
                   .metadata = table_.span<fb::Node>(model.metadata()),
                   .entries = table_.span<fb::Entry>(model.entries()),
                   .sorted = table_.span<std::uint32_t>(model.sorted()),
                   .text = text_of(table_.span<std::byte>(model.text())),
                   .origin = file.path()},
                  table_.span<fb::Tensor>(model.tensors()),
                  table_.span<std::int64_t>(model.dims()),
                  table_.span<fb::Storage>(model.storages()),
                  table_.span<fb::File>(model.files()),
                  digests_.size()};
  if (const fb::Graph* graph = model.graph()) {
    description_.graph = {
        table_.span<fb::GraphScope>(graph->scopes()),      table_.span<fb::GraphAttr>(graph->attrs()),
        table_.span<fb::GraphNode>(graph->nodes()),        table_.span<fb::GraphEntry>(graph->entries()),
        table_.span<std::uint32_t>(graph->control_deps()), table_.span<std::int64_t>(graph->integers()),
        table_.span<std::uint32_t>(graph->strings()),      text_of(table_.span<std::byte>(graph->text()))};
  }
  if (root.id() == nullptr || chunk_segments_.size() != digests_.size() ||
      chunk_offsets_.size() != digests_.size() || description_.sorted.size() != description_.entries.size() ||
      description_.entries.size() > limits::tensors || description_.tree.size() > limits::tree_nodes ||
      description_.files.size() > description_.storages.size()) {
    description_.damaged("its tables disagree");
  }
  id_ = load_unaligned<Digest>(root.id());
}

ChunkRecord Manifest::chunk(const fb::Storage& storage, std::uint64_t index) const {
  const std::uint64_t number = storage.first_chunk() + index;
  const ChunkRecord record{digests_[number], chunk_segments_[number], chunk_offsets_[number],
                           static_cast<std::uint32_t>(chunk_length(storage.size(), index)),
                           storage.size() > chunk_size};
  const bool sound = record.zero() ? record.length == chunk_size
                                   : record.segment < segment_count_ && record.offset >= header_size &&
                                         record.offset % alignment_for(storage.size()) == 0;
  if (!sound) description_.damaged(cat("chunk ", number, " has an impossible place"));
  return record;
}

flatbuffers::FlatBufferBuilder encode_manifest(const Digest& id, const Description& description,
                                               const Placement& placement) {
  const std::uint64_t size =
      description.tree.size_bytes() + description.metadata.size_bytes() + description.entries.size_bytes() +
      description.sorted.size_bytes() + description.tensors.size_bytes() + description.dims.size_bytes() +
      description.storages.size_bytes() + description.files.size_bytes() + description.text.size() +
      description.graph.size_bytes() + placement.segments.size() * 16 + description.chunks * 26 + 1024;
  if (size >= FLATBUFFERS_MAX_BUFFER_SIZE)
    throw UnsupportedError("the model's manifest would pass 2 GiB; split the model");

  flatbuffers::FlatBufferBuilder out(size);
  // Each on its own line, since the order of arguments is the compiler's choice and the bytes must not be.
  const auto structs = [&]<typename T>(std::span<const T> items) {
    return items.empty() ? 0 : out.CreateVectorOfStructs(items.data(), items.size());
  };
  const auto numbers = [&]<typename T>(std::span<const T> items) {
    return items.empty() ? 0 : out.CreateVector(items.data(), items.size());
  };
  const auto digests = [&](const std::vector<Digest>& items) {
    return structs(std::span(reinterpret_cast<const fb::Digest*>(items.data()), items.size()));
  };
  const auto bytes = [&](std::string_view items) {
    return numbers(std::span(reinterpret_cast<const std::uint8_t*>(items.data()), items.size()));
  };
  flatbuffers::Offset<fb::Graph> graph;
  if (const GraphTables& tables = description.graph; !tables.empty()) {
    const auto characters = bytes(tables.text);
    const auto strings = numbers(tables.strings);
    const auto integers = numbers(tables.integers);
    const auto control_deps = numbers(tables.control_deps);
    const auto edges = structs(tables.entries);
    const auto nodes = structs(tables.nodes);
    const auto attrs = structs(tables.attrs);
    const auto scopes = structs(tables.scopes);
    graph = fb::CreateGraph(out, scopes, attrs, nodes, edges, control_deps, integers, strings, characters);
  }
  const auto text = bytes(description.text);
  const auto files = structs(description.files);
  const auto storages = structs(description.storages);
  const auto dims = numbers(description.dims);
  const auto tensors = structs(description.tensors);
  const auto sorted = numbers(description.sorted);
  const auto entries = structs(description.entries);
  const auto metadata = structs(description.metadata);
  const auto tree = structs(description.tree);
  const auto model =
      fb::CreateModel(out, tree, metadata, entries, sorted, tensors, dims, storages, files, text, graph);
  const auto chunk_offsets = numbers(std::span(placement.chunk_offsets));
  const auto chunk_segments = numbers(std::span(placement.chunk_segments));
  const auto chunk_digests = digests(placement.chunk_digests);
  const auto segments = digests(placement.segments);
  const fb::Digest schema_id = to_schema(id);
  out.Finish(
      fb::CreateManifest(out, &schema_id, model, segments, chunk_digests, chunk_segments, chunk_offsets));
  return out;
}

}  // namespace mstore
