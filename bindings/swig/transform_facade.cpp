#include "transform_facade.hpp"

#include "options.hpp"

namespace mstore::facade {

Tree* compact(const Value& tree) {
  return new Tree{mstore::compact(tree)};
}

Tree* zeros_like(const Value& tree) {
  return new Tree{mstore::zeros_like(tree)};
}

Tree* quantize(const Value& tensor) {
  return new Tree{mstore::quantize(Options::typed<TensorView>(tensor, "tensor", "a tensor"))};
}

Tree* dequantize(const Value& composite) {
  return new Tree{mstore::dequantize(Options::typed<Composite>(composite, "composite", "a Composite"))};
}

}  // namespace mstore::facade
