#include "formats/gguf/blocks.hpp"

#include <algorithm>
#include <cstring>

#include "base/text.hpp"
#include "formats/gguf/gguf.hpp"
#include "tree/decoder.hpp"
#include "tree/names.hpp"

namespace mstore::gguf {
namespace {

/// Where a block's 16-bit scales lie. All its other fields are bytes.
struct Scales {
  std::string_view type;
  std::size_t offset;
  std::size_t count;
};

/// The types that llama.cpp converts between byte orders.
constexpr auto known_scales = std::to_array<Scales>(
    {{"Q4_0", 0, 1}, {"Q8_0", 0, 1}, {"Q4_K", 0, 2}, {"Q6_K", 208, 1}, {"MXFP4", 0, 0}, {"NVFP4", 0, 0}});

class SwappedBlocks final : public ByteReader {
 public:
  SwappedBlocks(TensorView blocks, std::uint64_t block_bytes, const Scales& scales)
      : blocks_(std::move(blocks)), block_bytes_(block_bytes), scales_(scales) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    const std::uint64_t first = offset - offset % block_bytes_;
    std::vector<std::byte> whole(round_up(offset + out.size(), block_bytes_) - first);
    blocks_.read(first, whole);
    for (std::size_t block = 0; block < whole.size(); block += block_bytes_) {
      for (std::size_t at = scales_.offset; at < scales_.offset + 2 * scales_.count; at += 2)
        std::swap(whole[block + at], whole[block + at + 1]);
    }
    std::ranges::copy(std::span(whole).subspan(offset - first, out.size()), out.begin());
  }

 private:
  TensorView blocks_;
  std::uint64_t block_bytes_;
  Scales scales_;
};

/// Each tensor in `value` is the number of its entry.
void find_quantized(const Value& value, const Description& model, std::map<std::string, Quantized>& found) {
  if (const auto* composite = value.get_if<Composite>();
      composite != nullptr && composite->kind == quantized_kind) {
    const Value* blocks = composite->parts.find("blocks");
    const auto* entry = blocks != nullptr ? blocks->get_if<std::int64_t>() : nullptr;
    const TensorType* type = block_type_of(*composite);
    if (entry == nullptr || type == nullptr || static_cast<std::uint64_t>(*entry) >= model.entries.size())
      return;
    TensorInfo tensor = model.info(static_cast<std::uint32_t>(*entry));
    if (tensor.dtype != DType::uint8 || tensor.shape.empty() || tensor.nbytes > std::uint64_t{1} << 56)
      return;
    if (tensor.nbytes > 0)
      tensor.shape.back() = tensor.shape.back() / type->block_bytes * type->block_elements;
    found[tensor.name] = {std::string(type->name), std::move(tensor.shape)};
  } else if (const std::vector<Value>* items = items_of(value)) {
    for (const Value& item : *items) find_quantized(item, model, found);
  } else if (const Dict* dict = members_of(value)) {
    for (const Member& member : dict->members) find_quantized(member.value, model, found);
  }
}

}  // namespace

const TensorType* block_type_of(const Composite& quantized) {
  const Value* name = quantized.attrs.find("type");
  const auto* type = std::ranges::find_if(tensor_types, [&](const TensorType& known) {
    return !known.dtype && name != nullptr && *name == Value(std::string(known.name));
  });
  return type != tensor_types.end() ? type : nullptr;
}

std::optional<TensorView> swapped_blocks(const TensorView& blocks, const TensorType& type) {
  const auto* scales = std::ranges::find(known_scales, type.name, &Scales::type);
  if (scales == known_scales.end()) return {};
  if (scales->count == 0 || blocks.size() == 0) return blocks;
  return TensorView::deferred(DType::uint8, blocks.shape(),
                              std::make_shared<SwappedBlocks>(blocks, type.block_bytes, *scales));
}

std::map<std::string, Quantized> quantized_tensors(const Description& model) {
  std::map<std::string, Quantized> found;
  if (model.text.find(quantized_kind) != std::string_view::npos)
    find_quantized(decode_tree(model, {}, [](std::uint32_t entry) { return Value(entry); }), model, found);
  return found;
}

}  // namespace mstore::gguf
