#pragma once

#include <cstdint>
#include <optional>
#include <span>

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
    Described found{};
    if (describe_(tensor, &found) != 0) {
      PyErr_Clear();
      return {};
    }
    const auto rank = static_cast<std::size_t>(found.rank);
    if (found.device_type != cpu || found.data == nullptr || (rank > 0 && found.strides == nullptr))
      return {};
    return Layout{found.data + found.offset, {found.shape, rank}, {found.strides, rank}};
  }

 private:
  // The binary layouts of DLPack 1's `DLTensor` and `DLPackExchangeAPI`.
  struct Described {
    const std::byte* data;
    std::int32_t device_type, device_index, rank;
    std::uint32_t dtype;
    const std::int64_t* shape;
    const std::int64_t* strides;
    std::uint64_t offset;
  };
  using Describe = int (*)(void* tensor, Described* out);
  struct Table {
    std::uint32_t major, minor;
    const void *older, *allocate, *export_owned, *import_owned;
    Describe describe;
  };
  static constexpr std::int32_t cpu = 1;

  Describe describe_ = nullptr;
};

}  // namespace mstore::host
