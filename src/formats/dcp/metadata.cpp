#include "formats/dcp/metadata.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "formats/torch/arguments.hpp"
#include "mstore/limits.hpp"
#include "tensor/layout.hpp"
#include "tree/names.hpp"

namespace mstore::dcp {
namespace {

using torch::PickleNode;

/// Enough for about a million pieces.
constexpr torch::OpcodeLimit metadata_limit = {std::size_t{1} << 26,
                                               "merge it with torch's dcp_to_torch_save"};

/// Classes go by their last names, since torch has moved them from module to module.
bool is_instance(const PickleNode& node, std::string_view name) {
  return node.kind == PickleNode::Kind::call && node.text.substr(node.text.rfind('.') + 1) == name;
}

class MetadataParser {
 public:
  explicit MetadataParser(const torch::Pickle& pickle)
      : root_(pickle.root()), budget_((1 << 16) + 8 * pickle.size()) {}

  std::vector<Item> run() {
    const PickleNode& described = field(root_, "state_dict_metadata");
    const PickleNode* places = find_field(root_, "storage_data");
    if (places == nullptr || !places->is_keyed) {
      throw Unholdable("it does not say where its pieces lie, as FileSystemWriter has since PyTorch 1.13; ",
                       "load it with the storage reader that goes with its writer, and save it again");
    }
    for (const auto& [index, place] : pairs(*places)) {
      const PickleNode* offsets = find_field(*index, "offset");
      places_[{text(field(*index, "fqn")), offsets != nullptr ? dims(*offsets) : Dims()}] = place;
    }
    std::map<std::string_view, const PickleNode*> unplaced;
    for (const auto& [name, description] : pairs(described)) {
      if (!unplaced.emplace(text(*name), description).second)
        throw Malformed("it describes ", quote(name->text), " twice");
    }

    std::vector<Item> items;
    // A planner of another's making may keep anything here.
    if (const PickleNode* paths = find_field(root_, "planner_data"); paths != nullptr && paths->is_keyed) {
      for (const auto& [name, path] : pairs(*paths)) {
        if (name->kind != PickleNode::Kind::text || !is_path(*path)) continue;
        if (const auto found = unplaced.extract(text(*name)))
          items.push_back(item(found.key(), *found.mapped(), keys(*path)));
      }
    }
    for (const auto& [name, description] : pairs(described)) {
      if (unplaced.contains(name->text))
        items.push_back(item(name->text, *description, {std::string(name->text)}));
    }
    return items;
  }

 private:
  /// A pickle can refer to one long value any number of times.
  void spend(std::uint64_t work) {
    if ((spent_ += work) > budget_) throw Malformed("it repeats its parts far more than torch does");
  }

  std::vector<std::pair<const PickleNode*, const PickleNode*>> pairs(const PickleNode& dict) {
    if (!dict.is_keyed) throw Malformed("its pickle has something else in place of a dict");
    spend(dict.items.size());
    std::vector<std::pair<const PickleNode*, const PickleNode*>> all;
    for (std::size_t i = 0; i < dict.items.size(); i += 2) all.emplace_back(dict.items[i], dict.items[i + 1]);
    return all;
  }

  /// Null if it is missing or None.
  const PickleNode* find_field(const PickleNode& object, std::string_view name) {
    if (object.state == nullptr || !object.state->is_keyed) return nullptr;
    const std::vector<PickleNode*>& fields = object.state->items;
    spend(fields.size());
    for (std::size_t i = 0; i < fields.size(); i += 2) {
      if (fields[i]->text == name && fields[i + 1]->kind != PickleNode::Kind::none) return fields[i + 1];
    }
    return nullptr;
  }

  const PickleNode& field(const PickleNode& object, std::string_view name) {
    const PickleNode* found = find_field(object, name);
    if (found == nullptr) throw Malformed("an object in its pickle has no ", name);
    return *found;
  }

  std::string_view text(const PickleNode& node) {
    spend(1 + node.text.size() / 2);
    return torch::string_of(node);
  }

  Dims dims(const PickleNode& node) {
    Dims numbers = torch::dims_of(node);
    spend(1 + numbers.size());
    return numbers;
  }

  bool is_path(const PickleNode& node) {
    spend(node.items.size());
    const auto is_key = [](const PickleNode* key) {
      return key->kind == PickleNode::Kind::text || key->kind == PickleNode::Kind::integer;
    };
    return (node.kind == PickleNode::Kind::tuple || node.kind == PickleNode::Kind::list) &&
           !node.items.empty() && node.items[0]->kind == PickleNode::Kind::text &&
           std::ranges::all_of(node.items, is_key);
  }

  std::vector<Key> keys(const PickleNode& path) {
    if (path.items.size() > limits::tree_depth)
      throw Unholdable("it is nested deeper than the limit of ", limits::tree_depth);
    std::vector<Key> all;
    for (const PickleNode* key : path.items)
      all.push_back(key->kind == PickleNode::Kind::text ? Key(std::string(text(*key))) : Key(key->number));
    return all;
  }

  Item item(std::string_view name, const PickleNode& description, std::vector<Key> path) {
    Item made{std::string(name), std::move(path), is_instance(description, "TensorStorageMetadata")};
    if (!made.is_tensor) {
      if (!is_instance(description, "BytesStorageMetadata")) {
        throw Unholdable(quote(name), " is described by ", quote(description.text),
                         ", which mstore does not know; merge it with torch's dcp_to_torch_save");
      }
      made.chunks.push_back(locate(name, {}));
      return made;
    }
    made.dtype = dtype_in(field(description, "properties"));
    made.shape = dims(field(description, "size"));
    std::set<std::pair<Dims, Dims>> seen;
    for (const PickleNode* listed : torch::sequence_of(field(description, "chunks"))) {
      Chunk chunk{dims(field(*listed, "offsets")), dims(field(*listed, "sizes"))};
      // torch never reads an empty piece, which may have the offsets of another.
      const bool is_idle = std::ranges::count(chunk.sizes, 0) > 0 && std::ranges::count(made.shape, 0) == 0;
      if (!is_idle && seen.emplace(chunk.offsets, chunk.sizes).second)
        made.chunks.push_back(locate(name, std::move(chunk)));
    }
    return made;
  }

  std::string dtype_in(const PickleNode& properties) {
    const bool is_tuple = properties.state != nullptr && properties.state->kind == PickleNode::Kind::tuple;
    const PickleNode& dtype = is_tuple ? torch::item_of(*properties.state, 0) : field(properties, "dtype");
    spend(dtype.text.size() / 2);
    return std::string(torch::of_kind(dtype, PickleNode::Kind::global, "a dtype").text);
  }

  Chunk locate(std::string_view name, Chunk chunk) {
    spend(name.size() / 2);
    const auto found = places_.find({name, chunk.offsets});
    if (found == places_.end()) {
      throw Malformed("it does not say where ", quote(name),
                      chunk.offsets.empty() ? "" : cat(" at ", shape_text(chunk.offsets)), " lies");
    }
    const PickleNode& place = *found->second;
    if (const PickleNode* transforms = find_field(place, "transform_descriptors");
        transforms != nullptr && !torch::sequence_of(*transforms).empty()) {
      throw Unholdable(quote(name), " was written through the extension ", quote(text(*transforms->items[0])),
                       ", which mstore cannot undo; save it without extensions, or merge it with torch's ",
                       "dcp_to_torch_save");
    }
    chunk.file = text(field(place, "relative_path"));
    if (!is_safe_relative_path(chunk.file))
      throw Malformed("it puts ", quote(name), " in ", quote(chunk.file), ", which is not within its folder");
    chunk.start = static_cast<std::uint64_t>(torch::integer_of(field(place, "offset")));
    chunk.length = static_cast<std::uint64_t>(torch::integer_of(field(place, "length")));
    return chunk;
  }

  const PickleNode& root_;
  std::uint64_t budget_;
  std::uint64_t spent_ = 0;
  /// By name and offsets.
  std::map<std::pair<std::string_view, Dims>, const PickleNode*> places_;
};

}  // namespace

std::vector<Item> parse_metadata(Stretch bytes) {
  ByteCursor cursor(bytes.read(), "its pickle");
  const torch::Pickle pickle(cursor, metadata_limit);
  return MetadataParser(pickle).run();
}

}  // namespace mstore::dcp
