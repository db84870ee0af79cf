#include "dlpack.hpp"

#include <cstdint>
#include <memory>

#include "dlpack_tensor.hpp"

namespace mstore::host {
namespace {

/// A consumer renames the capsule, and then owns what it holds.
constexpr const char* unconsumed = "dltensor";

/// The layout of `DLManagedTensor`, which the protocol fixes.
struct ManagedTensor {
  DlpackTensor tensor;
  void* context = nullptr;
  void (*release)(ManagedTensor*) = nullptr;
};

struct LentTensor {
  ManagedTensor managed;
  Dims shape;
  Dims strides;
  std::shared_ptr<const void> owner;
};

ManagedTensor* managed_in(PyObject* capsule) {
  void* pointer = PyCapsule_GetPointer(capsule, unconsumed);
  if (pointer == nullptr) throw PythonError();
  return static_cast<ManagedTensor*>(pointer);
}

void release_lent(ManagedTensor* managed) {
  delete static_cast<LentTensor*>(managed->context);
}

void drop_capsule(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, unconsumed) != 0) release_lent(managed_in(capsule));
}

}  // namespace

Object dlpack_capsule(const TensorView& tensor, PyObject* sample) {
  auto lent = std::make_unique<LentTensor>(
      LentTensor{.shape = tensor.shape(), .strides = tensor.strides(), .owner = tensor.buffer().owner});
  // Along a length of 1, a file may give any stride.
  for (std::size_t i = 0; i < tensor.rank(); ++i) {
    if (lent->shape[i] <= 1 && lent->strides[i] >> 48 != 0) lent->strides[i] = 0;
  }
  lent->managed = {.tensor = {.data = tensor.data(),
                              .rank = static_cast<std::int32_t>(tensor.rank()),
                              .element_type = managed_in(sample)->tensor.element_type,
                              .shape = lent->shape.data(),
                              .strides = lent->strides.data()},
                   .context = lent.get(),
                   .release = release_lent};
  Object capsule(PyCapsule_New(&lent->managed, unconsumed, drop_capsule));
  [[maybe_unused]] const auto* now_the_capsules = lent.release();
  return capsule;
}

}  // namespace mstore::host
