#include "tensor/converted_view.hpp"

#include "base/text.hpp"
#include "tensor/backing.hpp"
#include "tensor/layout.hpp"

namespace mstore {
namespace {

class ConvertingReader final : public ByteReader {
 public:
  ConvertingReader(const void* data, DType dtype, Dims shape, Dims byte_strides, Conversion conversion,
                   std::shared_ptr<const void> owner)
      : data_(static_cast<const std::byte*>(data)),
        dtype_(dtype),
        shape_(std::move(shape)),
        byte_strides_(std::move(byte_strides)),
        conversion_(conversion),
        owner_(std::move(owner)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    const std::size_t size = info(dtype_).size();
    if (const Backing* backing = backing_of(owner_)) {
      gather(*backing, data_, size, shape_, byte_strides_, offset / size, out);
    } else {
      gather(data_, size, shape_, byte_strides_, offset / size, out);
    }
    apply(conversion_, dtype_, out);
  }

 private:
  const std::byte* data_;
  DType dtype_;
  Dims shape_;
  Dims byte_strides_;
  Conversion conversion_;
  std::shared_ptr<const void> owner_;
};

}  // namespace

TensorView converted_view(const void* data, DType dtype, Dims shape, Dims byte_strides, Conversion conversion,
                          std::shared_ptr<const void> owner) {
  if (info(dtype).packed() || byte_strides.size() != shape.size()) {
    throw ArgumentError(cat("a ", info(dtype).name, " tensor of shape ", shape_text(shape),
                            " cannot have the byte strides ", shape_text(byte_strides)));
  }
  auto reader = std::make_shared<ConvertingReader>(data, dtype, shape, std::move(byte_strides), conversion,
                                                   std::move(owner));
  return TensorView::deferred(dtype, std::move(shape), std::move(reader));
}

}  // namespace mstore
