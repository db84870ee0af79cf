#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "dlpack_tensor.hpp"
#include "object.hpp"

namespace mstore::host {

/// Asks a tensor for its address, shape and strides through DLPack's table of C functions: one call, where
/// its attributes take several and make objects. It keeps the GIL.
class LayoutReader {
 public:
  /// The spans are the tensor's own, so any Python code may change them.
  struct Layout {
    const std::byte* first;
    std::span<const std::int64_t> shape;
    std::span<const std::int64_t> strides;
  };

  explicit LayoutReader(PyObject* tensor_class) {
    constexpr const char* name = "__dlpack_c_exchange_api__";
    constexpr const char* capsule_name = "dlpack_exchange_api";
    if (PyObject_HasAttrString(tensor_class, name) == 0) return;
    const Object capsule = attribute(tensor_class, name);
    if (PyCapsule_IsValid(capsule, capsule_name) == 0) return;
    const auto* table = static_cast<const Table*>(PyCapsule_GetPointer(capsule, capsule_name));
    if (table->major == 1) describe_ = table->describe;
  }

  /// Empty if the class has no such table, or the tensor has no address in main memory.
  std::optional<Layout> read(PyObject* tensor) const {
    if (describe_ == nullptr) return {};
    DlpackTensor found;
    if (describe_(tensor, &found) != 0) {
      PyErr_Clear();
      return {};
    }
    const auto rank = static_cast<std::size_t>(found.rank);
    if (found.device_type != DlpackTensor::main_memory || found.data == nullptr ||
        (rank > 0 && found.strides == nullptr))
      return {};
    return Layout{found.data + found.byte_offset, {found.shape, rank}, {found.strides, rank}};
  }

 private:
  using Describe = int (*)(void* tensor, DlpackTensor* out);
  /// The binary layout of DLPack 1's `DLPackExchangeAPI`.
  struct Table {
    std::uint32_t major, minor;
    const void *older, *allocate, *export_owned, *import_owned;
    Describe describe;
  };

  Describe describe_ = nullptr;
};

}  // namespace mstore::host
