#pragma once

// Loading onto a GPU. Only torch has devices, so only Python wraps this.

#ifdef SWIG
// clang-format off
%newobject load_unread;
%newobject load_file_unread;
%newobject tensors_unread;
%newobject tree_of;
%newobject placed;
// clang-format on
#else
#include "device/upload.hpp"
#include "place_facade.hpp"
#endif

namespace mstore {
namespace facade {

#ifndef SWIG
struct ScriptBus {
  std::shared_ptr<device::InboundBus> bus;
  device::RingShape shape;
};

/// Marks a tensor that has reached a device.
struct Arrived final : ByteReader {
  Arrived(std::uint32_t tensor, device::Layout::Tensor where) : number(tensor), place(std::move(where)) {}
  void read(std::uint64_t, std::span<std::byte>) const override;

  /// Tied tensors have one.
  std::uint32_t number;
  device::Layout::Tensor place;
};
#endif

/// As `load` and `load_file`, for an `UploadHandle`. See `unread_tree`.
Tree* load_unread(const PlaceHandle& place, const std::string& ref, const Value& options,
                  const Value& window_size);
Tree* load_file_unread(const Path& path, const Value& options);
Tree* tensors_unread(const ModelHandle& model, const Value& window_size);
Tree* tree_of(const Value& value);

/// A tree on its way to a device.
class UploadHandle {
 public:
  /// Takes the tree's value.
  explicit UploadHandle(Tree& tree);

  /// Of the arrays that the device must hold, in bytes.
  Value sizes() const;
  void send(const ScriptBus& bus) const;
  /// The tree, with every tensor marked as `Arrived`. The last call.
  Tree* placed();

 private:
  Value tree_;
  std::vector<TensorView*> leaves_;
  device::Layout layout_;
};

/// Sends each of a list of tensors, in C order, to the array of the same number.
void send_elements(const Value& tensors, const ScriptBus& bus);

}  // namespace facade
}  // namespace mstore
