#include "formats/bigdl/tensors.hpp"

#include <algorithm>
#include <unordered_map>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "mstore/limits.hpp"
#include "mstore/transform.hpp"
#include "tensor/layout.hpp"

namespace mstore::bigdl {
namespace {

bool is_empty(const Tensor& tensor) {
  return tensor.storage == -1 || (tensor.shape.empty() && !tensor.scalar) ||
         std::ranges::count(tensor.shape, 0) > 0;
}

class Collector {
 public:
  Collector(const InputFile& input, const Storages& storages) : input_(input), storages_(storages) {}

  void add(Layer& layer, const std::string& prefix) {
    layer.path = unique(prefix + layer.name, layer_names_);
    for (const Tensor& tensor : layer.tensors) {
      name_ = layer.tensor_names.emplace_back(unique(cat(layer.path, "/", tensor.slot), tensor_names_));
      tree_.append(name_, resolve(tensor));
    }
    for (Layer& child : layer.children) add(child, layer.path + "/");
    for (Layer& held : layer.held) add(held, cat(layer.path, "/", held.slot, "/"));
  }

  Dict take() { return std::move(tree_); }

 private:
  using Uses = std::unordered_map<std::string, std::size_t>;

  /// One layer may be used twice, and nothing stops two from having one name.
  std::string unique(const std::string& wanted, Uses& uses) {
    if (wanted.size() > limits::name_bytes || (name_bytes_ += wanted.size()) > limits::text_bytes / 4)
      throw UnsupportedError(
          cat(quote(input_.path()), " passes the limits on the length of names, at ", quote(wanted)));
    std::size_t& count = uses[wanted];
    if (++count == 1) return wanted;
    while (!uses.try_emplace(cat(wanted, "#", count), 1).second) ++count;
    return cat(wanted, "#", count);
  }

  [[noreturn]] void fail(const std::string& cause) const {
    input_.fail(cat("the tensor ", quote(name_), " ", cause, "; copy or save the model again"));
  }

  Value resolve(const Tensor& tensor) {
    const std::optional<DType> dtype = dtype_for(tensor.type);
    if (!checked_nbytes(dtype.value_or(DType::uint8), tensor.shape))
      fail(cat("has the impossible shape ", shape_text(tensor.shape)));
    if (is_empty(tensor)) {
      if (!tensor.shape.empty() && element_count(tensor.shape) > 0) fail("has a shape and no storage");
      if (!dtype) return List();
      return TensorView::zeros(*dtype, tensor.shape.empty() ? Dims{0} : tensor.shape);
    }
    const auto found = storages_.find(tensor.storage);
    if (found == storages_.end())
      fail(cat("needs the storage ", tensor.storage,
               ", which is missing; the weight file may be another model's"));
    const Storage& storage = found->second;
    if (storage.dtype != dtype || tensor.quantized == storage.bytes.empty())
      fail("is of another type than its storage");
    if (tensor.quantized) return quantized(tensor, storage);

    const std::uint64_t size = dtype ? info(*dtype).size() : 1;
    const std::uint64_t offset = static_cast<std::uint64_t>(tensor.offset - 1) * size;
    if (tensor.offset < 1 || tensor.strides.size() != tensor.shape.size() ||
        !view_fits(dtype.value_or(DType::uint8), tensor.shape, tensor.strides, offset,
                   dtype ? storage.elements.size : storage.strings.size())) {
      fail(cat("leaves its storage, with shape ", shape_text(tensor.shape), ", strides ",
               shape_text(tensor.strides), " and offset ", tensor.offset));
    }
    if (dtype) return TensorView(storage.elements, offset, *dtype, tensor.shape, tensor.strides);
    return strings(storage, static_cast<std::int64_t>(offset), tensor.shape, tensor.strides);
  }

  /// No dtype holds strings, so they become nested lists.
  Value strings(const Storage& storage, std::int64_t offset, DimsView shape, DimsView strides) {
    const auto* text = storage.strings[static_cast<std::size_t>(offset)].get_if<std::string>();
    if (++strings_ > most_items ||
        (name_bytes_ += text != nullptr ? text->size() : 0) > limits::text_bytes / 4)
      throw UnsupportedError(
          cat(quote(input_.path()), " passes the limits on tensors of strings, at ", quote(name_)));
    if (shape.empty()) return storage.strings[static_cast<std::size_t>(offset)];
    List list;
    for (std::int64_t i = 0; i < shape[0]; ++i)
      list.items.push_back(strings(storage, offset + i * strides[0], shape.subspan(1), strides.subspan(1)));
    return list;
  }

  Composite quantized(const Tensor& tensor, const Storage& storage) const {
    const std::int64_t rows = tensor.shape.size() > 1 ? tensor.shape[0] : 1;
    const std::uint64_t statistic_bytes = static_cast<std::uint64_t>(rows) * sizeof(float);
    if (tensor.shape.empty() || storage.bytes.size() != element_count(tensor.shape) ||
        storage.elements.size != 3 * statistic_bytes) {
      fail(cat("has quantised data that does not suit its shape, ", shape_text(tensor.shape)));
    }
    Composite made{std::string(rowwise_int8), {}, {}};
    made.parts.append("values", TensorView(input_.buffer(storage.bytes), 0, DType::int8, tensor.shape));
    std::uint64_t offset = 0;
    for (const char* name : {"max", "min", "sum"}) {
      // A buffer each, or they would count as compacted.
      const Buffer part{storage.elements.owner, storage.elements.data + offset, statistic_bytes};
      made.parts.append(name, TensorView(part, 0, DType::float32, {rows}));
      offset += statistic_bytes;
    }
    // A count, that many numbers, then the kind.
    const std::vector<std::int64_t>& descriptor = storage.descriptor;
    if (descriptor.empty()) return made;
    if (descriptor.size() < 2 || descriptor.size() > 64 || descriptor[0] != std::ssize(descriptor) - 2)
      fail("has a malformed descriptor");
    made.attrs = {{"descriptor_kind", descriptor.back()},
                  {"descriptor", List{std::vector<Value>(descriptor.begin() + 1, descriptor.end() - 1)}}};
    return made;
  }

  const InputFile& input_;
  const Storages& storages_;
  Dict tree_;
  Uses layer_names_;
  Uses tensor_names_;
  std::string name_;
  std::size_t name_bytes_ = 0;
  std::size_t strings_ = 0;
};

}  // namespace

bool lacks_data(const Layer& layer, const Storages& storages) {
  const auto missing = [&](const Tensor& tensor) {
    return !is_empty(tensor) && !storages.contains(tensor.storage);
  };
  const auto below = [&](const Layer& inner) { return lacks_data(inner, storages); };
  return std::ranges::any_of(layer.tensors, missing) || std::ranges::any_of(layer.children, below) ||
         std::ranges::any_of(layer.held, below);
}

Dict collect_tensors(const InputFile& input, Layer& root, const Storages& storages) {
  Collector collector(input, storages);
  collector.add(root, "");
  return collector.take();
}

}  // namespace mstore::bigdl
