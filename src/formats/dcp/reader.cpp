#include <algorithm>
#include <deque>
#include <map>

#include "base/report.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/dcp/metadata.hpp"
#include "formats/dcp/mosaic.hpp"
#include "formats/dcp/nesting.hpp"
#include "formats/dcp/part_files.hpp"
#include "formats/dcp/rank_shards.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/torch/saves.hpp"
#include "formats/torch/storage.hpp"
#include "formats/zip/archive.hpp"
#include "tensor/layout.hpp"

namespace mstore::dcp {
namespace {

/// A chunk, and the value that is read from it.
struct Slot {
  const Item* item;
  const Chunk* chunk;
  Value value;

  std::string subject() const {
    const bool is_whole = chunk->sizes == item->shape;
    return is_whole ? quote(item->name)
                    : cat("the piece of ", quote(item->name), " at ", shape_text(chunk->offsets));
  }
};

/// All that the ranks say of one name.
struct Entry {
  const Item* item;
  std::vector<Slot*> slots;
};

class CheckpointReader {
 public:
  CheckpointReader(const InputFile& input, Inputs& inputs)
      : input_(input), folder_(os::parent_of(input.path())), inputs_(inputs), joiner_(inputs) {}

  Contents run() {
    add_items(input_);
    for (const std::string& path : other_ranks()) add_items(open_part(path, inputs_));
    for (auto& [file, slots] : slots_by_file_) read_part(open_part(cat(folder_, "/", file), inputs_), slots);

    Nesting tree;
    for (const Entry& entry : entries_) tree.add(entry.item->name, entry.item->path, value_of(entry));
    joiner_.report(input_.path(),
                   "its own are read, or else the lowest rank's; name another rank's metadata "
                   "for that one's");
    // Shapes show a missing piece, but not a missing rank's own keys, such as a later stage's of a pipeline.
    if (std::ranges::any_of(items_,
                            [&](const std::vector<Item>& own) { return own.size() < entries_.size(); }))
      warn_of_uncounted_ranks(folder_, items_.size());
    Contents contents = saves_.contents("dcp", tree.finish(), folder_);
    contents.checksummed &= !has_safetensors_;
    return contents;
  }

 private:
  /// With `use_collectives=False`, each rank describes only what it wrote.
  std::vector<std::string> other_ranks() const {
    const std::optional<std::uint64_t> own = rank_of_metadata(input_.path());
    if (!own) return {};
    std::uint64_t ranks = 0;
    for (const std::string& name : os::list_directory(folder_)) ranks += rank_of_metadata(name) ? 1 : 0;
    // If the numbers have a gap, one of these is missing, and opening it says so.
    std::vector<std::string> paths;
    for (std::uint64_t rank = 0; rank < ranks; ++rank) {
      if (rank != *own) paths.push_back(cat(folder_, "/__", rank, ".metadata"));
    }
    // A rank writes its metadata last.
    if (os::status(cat(folder_, "/__", ranks, "_0.distcp")))
      paths.push_back(cat(folder_, "/__", ranks, ".metadata"));
    return paths;
  }

  void add_items(const InputFile& metadata) {
    const std::vector<Item>& items =
        items_.emplace_back(naming_file(metadata.path(), [&] { return parse_metadata(metadata.bytes()); }));
    metadata.forget_what_was_read();
    for (const Item& item : items) {
      const auto [place, fresh] = places_.try_emplace(item.name, entries_.size());
      if (fresh) entries_.push_back({&item});
      Entry& entry = entries_[place->second];
      if (entry.item->is_tensor != item.is_tensor || entry.item->dtype != item.dtype ||
          entry.item->shape != item.shape) {
        joiner_.note_difference(item.name);
        continue;
      }
      for (const Chunk& chunk : item.chunks) {
        entry.slots.push_back(&slots_.emplace_back(Slot{&item, &chunk}));
        slots_by_file_[chunk.file].push_back(&slots_.back());
      }
    }
  }

  void read_part(const InputFile& part, std::vector<Slot*>& slots) {
    std::ranges::stable_sort(slots, {}, [](const Slot* slot) { return slot->chunk->start; });
    std::uint64_t end = 0;
    for (std::size_t i = 0; i < slots.size(); ++i) {
      Slot& slot = *slots[i];
      const Stretch bytes = part.slice(slot.chunk->start, slot.chunk->length, slot.subject());
      if (slot.chunk->start < end)
        throw Malformed("it puts ", slot.subject(), " over another's bytes in ", quote(slot.chunk->file));
      end = slot.chunk->start + slot.chunk->length;
      if (!zip::recognise(bytes) && safetensors::recognise(part.bytes().substr(slot.chunk->start)))
        return read_safetensors(part, std::span(slots).subspan(i));
      slot.value = read_archive(part, bytes, slot);
      require_as_described(part, slot);
      part.forget_what_was_read();
      report_progress({"reading"});
    }
  }

  Value read_archive(const InputFile& part, Stretch bytes, const Slot& slot) {
    return naming_file(part.path(), [&] {
      try {
        return saves_.read(part, bytes, inputs_);
      } catch (const Malformed& cause) {
        throw Malformed("in the archive of ", slot.subject(), " at offset ", slot.chunk->start, ", ",
                        cause.what());
      }
    });
  }

  /// With `SerializationFormat.SAFETENSORS`, a file ends with all its tensors under one header.
  void read_safetensors(const InputFile& part, std::span<Slot* const> slots) {
    const std::uint64_t start = slots[0]->chunk->start;
    std::map<std::string, Piece> pieces;
    for (auto& [name, piece] : read_pieces(part, start).pieces) pieces.emplace(name, std::move(piece));
    for (Slot* slot : slots) {
      auto found = pieces.extract(slot->item->name);
      if (!found || slot->chunk->start != start || found.mapped().offsets != slot->chunk->offsets)
        part.fail(cat("it lacks ", slot->subject(), "; copy it again from the same save as its .metadata"));
      slot->value = std::move(found.mapped().value);
      require_as_described(part, *slot);
      if (auto* tensor = slot->value.get_if<TensorView>()) tensor->set_traits({.torch = true});
    }
    has_safetensors_ = true;
    part.forget_what_was_read();
  }

  static void require_as_described(const InputFile& part, const Slot& slot) {
    if (!slot.item->is_tensor) return;
    const auto refuse = [&](const std::string& found) {
      part.fail(cat("it has ", found, " for ", slot.subject(), ", which is ", printable(slot.item->dtype),
                    shape_text(slot.chunk->sizes), "; copy it again from the same save as its .metadata"));
    };
    const TensorView* tensor = elements_of(slot.value);
    if (tensor == nullptr) {
      // A quantised tensor, or one of a subclass.
      if (slot.value.get_if<Composite>() == nullptr && slot.value.get_if<Dict>() == nullptr)
        refuse(cat("a value of type ", slot.value.type_name()));
      if (slot.chunk->sizes == slot.item->shape) return;
      throw Unholdable("the pieces of ", quote(slot.item->name), " are not plain tensors, so only torch can ",
                       "join them; merge it with dcp_to_torch_save");
    }
    const std::optional<DType> dtype = torch::named_dtype(slot.item->dtype);
    const bool is_plain = slot.value.get_if<TensorView>() != nullptr;
    // torch writes every element, so more would be a view that repeats them.
    if ((is_plain ? dtype != tensor->dtype() : dtype.has_value()) ||
        torch_shape(*tensor) != slot.chunk->sizes || tensor->nbytes() > slot.chunk->length)
      refuse(
          cat(info(tensor->dtype()).name, shape_text(tensor->shape()), " in ", slot.chunk->length, " bytes"));
  }

  Value value_of(const Entry& entry) {
    const Item& item = *entry.item;
    if (entry.slots.empty()) throw Malformed("it has no piece of ", quote(item.name));
    if (!item.is_tensor) {
      for (const Slot* copy : std::span(entry.slots).subspan(1))
        joiner_.compare(item.name, entry.slots[0]->value, copy->value);
      return std::move(entry.slots[0]->value);
    }
    std::vector<Piece> pieces;
    for (Slot* slot : entry.slots) pieces.push_back({slot->chunk->offsets, std::move(slot->value)});
    return joiner_.join(item.name, item.shape, std::move(pieces));
  }

  const InputFile& input_;
  const std::string folder_;
  Inputs& inputs_;
  Joiner joiner_;
  torch::Saves saves_;
  /// By rank.
  std::deque<std::vector<Item>> items_;
  std::vector<Entry> entries_;
  /// In `entries_`, by name.
  std::map<std::string_view, std::size_t> places_;
  std::deque<Slot> slots_;
  std::map<std::string_view, std::vector<Slot*>> slots_by_file_;
  bool has_safetensors_ = false;
};

}  // namespace

bool recognise(Stretch bytes) {
  const std::string_view start = bytes.head(96);
  return start.starts_with("\x80") && start.find("torch.distributed.") != std::string_view::npos &&
         start.find(".checkpoint.metadata") != std::string_view::npos;
}

Contents read(const InputFile& input, Inputs& inputs) {
  return CheckpointReader(input, inputs).run();
}

}  // namespace mstore::dcp
