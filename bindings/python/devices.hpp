#pragma once

#include <map>
#include <tuple>

#include "device/download.hpp"
#include "device_facade.hpp"
#include "object.hpp"

// Python's side of the copies to and from a device.
namespace mstore::host {

/// From a `mstore._torch.bus.Bus`.
facade::ScriptBus to_bus(PyObject* object);

/// The tensors of one tree that are not in main memory. Their views keep alive all that reading them needs.
class DeviceTensors {
 public:
  /// `tensor` is the `.data` of `original`.
  TensorView view_of(PyObject* tensor, PyObject* original, DType dtype, Dims shape);

 private:
  struct Device {
    std::shared_ptr<device::Download> download;
    /// By the bus's numbers.
    std::map<std::uint32_t, std::shared_ptr<const FarStorage>> arrays;
    /// By array, offset, dtype, shape and strides, since tied tensors must have one reader.
    std::map<std::tuple<const FarStorage*, std::uint64_t, DType, Dims, Dims>, TensorView> views;

    /// From a number and a size, or None.
    std::shared_ptr<const FarStorage> array(PyObject* described);
  };

  /// A `mstore._torch.download.Buses`.
  Object buses_;
  std::map<PyObject*, Device> devices_;
};

}  // namespace mstore::host
