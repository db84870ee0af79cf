#include "model/catalog.hpp"

#include <algorithm>
#include <cstring>

#include "base/text.hpp"
#include "model/description_format.hpp"
#include "model/model_id.hpp"
#include "tensor/memory.hpp"
#include "transfer_generated.h"
#include "tree/decoder.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

/// The entries are the tree's tensors, in order and under their flat names, and `sorted` finds each.
bool names_follow_tree(const Description& description) {
  const Value placeholder = TensorView::zeros(DType::uint8, {0});
  std::uint32_t decoded = 0;
  std::uint32_t named = 0;
  bool sound = true;
  const Value tree = decode_tree(description, {}, [&](std::uint32_t entry) {
    sound &= entry == decoded++;
    return Value(placeholder);
  });
  for_each_leaf(tree, [&](const std::string& name, const Value& leaf) {
    if (leaf.get_if<TensorView>() != nullptr) sound &= description.name(named++) == name;
  });
  const auto key = [&](std::uint32_t entry) { return std::pair(description.name(entry), entry); };
  return sound && named == description.entries.size() &&
         std::ranges::adjacent_find(description.sorted, std::greater_equal(), key) ==
             description.sorted.end();
}

/// What each tensor says of its names, and each storage of its tensors, is so.
bool counts_follow_entries(const Description& description) {
  std::vector<std::uint32_t> names_of_tensor(description.tensors.size());
  for (std::uint32_t i = 0; i < description.entries.size(); ++i) {
    const std::uint32_t tensor = description.entries[i].tensor();
    const std::uint32_t first = description.tensor(tensor).first_entry;
    if (names_of_tensor[tensor]++ == 0 && first != i) return false;
  }
  std::vector<std::uint32_t> tensors_of_storage(description.storages.size());
  for (std::size_t i = 0; i < description.tensors.size(); ++i) {
    const TensorRecord tensor = description.tensor(i);
    if (names_of_tensor[i] == 0 || tensor.tied != (names_of_tensor[i] > 1)) return false;
    ++tensors_of_storage[tensor.storage];
  }
  return std::ranges::equal(description.storages, tensors_of_storage, {}, &fb::Storage::tensors);
}

}  // namespace

Catalog Catalog::of(const Description& description, std::span<const Digest> digests) {
  if (digests.size() != description.chunks) description.damaged("its tables disagree");
  return {model_id(description, digests), description, digests};
}

Catalog Catalog::decode(std::string_view bytes, const std::string& origin) {
  const Buffer aligned = allocate(bytes.size(), true);
  std::ranges::copy(bytes_of(bytes), aligned.data);
  const auto& root = verified_root<fb::Catalog>({aligned.data, bytes.size()}, origin);
  const auto digests = span_of<Digest>(root.chunk_digests(), origin);
  Catalog catalog{load_unaligned<Digest>(root.id()), read_description(*root.model(), digests.size(), origin),
                  digests, aligned.owner};
  // First, since storages that share their chunks could make the id's encoding any size.
  catalog.shapes();
  catalog.check_id();
  if (!names_follow_tree(catalog.description) || !counts_follow_entries(catalog.description))
    catalog.description.damaged("its tables disagree");
  return catalog;
}

std::string Catalog::encode() const {
  flatbuffers::FlatBufferBuilder out = builder_for(description, digests.size_bytes());
  const auto model = write_description(out, description);
  const auto chunk_digests = write_vector(out, digests);
  const fb::Digest schema_id = to_schema(id);
  out.Finish(fb::CreateCatalog(out, &schema_id, model, chunk_digests));
  return std::string(text_of(finished_bytes(out)));
}

std::vector<ChunkShape> Catalog::shapes() const {
  std::vector<ChunkShape> all;
  all.reserve(digests.size());
  for (std::size_t i = 0; i < description.storages.size(); ++i) {
    const fb::Storage& storage = description.storage(i);
    if (storage.first_chunk() != all.size()) description.damaged("its storages are out of order");
    for (std::uint64_t index = 0; index < chunk_count(storage.size()); ++index)
      all.push_back({storage.size(), index});
  }
  if (all.size() != digests.size()) description.damaged("its tables disagree");
  return all;
}

void Catalog::check_id() const {
  if (model_id(description, digests) != id) description.damaged("its contents do not give its id");
}

}  // namespace mstore
