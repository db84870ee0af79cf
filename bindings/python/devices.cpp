#include "devices.hpp"

#include "host.hpp"
#include "tensor/layout.hpp"

namespace mstore::host {
namespace {

std::uint64_t natural_at(PyObject* tuple, Py_ssize_t index) {
  return static_cast<std::uint64_t>(integer_of(item(tuple, index)));
}

Object natural(std::uint64_t value) {
  return Object(PyLong_FromUnsignedLongLong(value));
}

Object address_of(std::span<std::byte> memory) {
  return Object(PyLong_FromVoidPtr(memory.data()));
}

template <typename... Items>
Object packed(const Items&... items) {
  return Object(PyTuple_Pack(sizeof...(items), items.get()...));
}

Object list_of(std::span<const device::Piece> pieces) {
  Object list(PyList_New(0));
  for (const auto& [array, offset, length, position] : pieces)
    check(PyList_Append(list, packed(natural(array), natural(offset), natural(length), natural(position))));
  return list;
}

class PythonBus final : public device::InboundBus {
 public:
  explicit PythonBus(PyObject* object) : object_(Object::borrow(object).share()) {}

  std::vector<std::byte*> buffers(std::size_t count, std::uint64_t size) override {
    const Gil gil;
    const Object addresses = call(attribute(object_.get(), "buffers"), natural(count), natural(size));
    std::vector<std::byte*> all;
    for (std::size_t i = 0; i < count; ++i)
      all.push_back(reinterpret_cast<std::byte*>(natural_at(addresses, static_cast<Py_ssize_t>(i))));
    return all;
  }

  void exchange(std::span<const Start> starts, std::optional<std::size_t> awaited) override {
    const Gil gil;
    const Object list(PyList_New(0));
    for (const auto& [buffer, cargo] : starts)
      check(PyList_Append(list, packed(natural(buffer), list_of(cargo->small), list_of(cargo->large))));
    call(attribute(object_.get(), "exchange"), list, awaited ? natural(*awaited) : Object::borrow(Py_None));
  }

  std::shared_ptr<void> pin(std::span<std::byte> memory) override {
    const Gil gil;
    Object held = call(attribute(object_.get(), "pin"), address_of(memory), natural(memory.size()));
    return held == Py_None ? nullptr : std::move(held).share();
  }

  void copy_into(std::span<std::byte> memory, std::span<const device::Piece> pieces) override {
    const Gil gil;
    call(attribute(object_.get(), "copy_into"), address_of(memory), natural(memory.size()), list_of(pieces));
  }

 private:
  std::shared_ptr<PyObject> object_;
};

}  // namespace

facade::ScriptBus to_bus(PyObject* object) {
  facade::ScriptBus made{std::make_shared<PythonBus>(object)};
  if (const Object ring = attribute(object, "ring"); ring != Py_None)
    made.shape = {natural_at(ring, 0), natural_at(ring, 1), natural_at(ring, 2), natural_at(ring, 3)};
  return made;
}

std::shared_ptr<const FarStorage> DeviceTensors::Device::array(PyObject* described) {
  if (described == Py_None) return nullptr;
  const auto number = static_cast<std::uint32_t>(natural_at(described, 0));
  std::shared_ptr<const FarStorage>& known = arrays[number];
  if (!known) known = download->array(number, natural_at(described, 1));
  return known;
}

TensorView DeviceTensors::view_of(PyObject* tensor, PyObject* original, DType dtype, Dims shape) {
  if (element_count(shape) == 0) return TensorView::borrow(nullptr, dtype, std::move(shape));
  if (buses_.get() == nullptr) buses_ = call(imported("mstore._torch.download", "Buses"));
  const Object place = call(attribute(buses_, "place"), tensor, original);
  Device& home = devices_[item(place, 0)];
  if (!home.download) {
    const facade::ScriptBus bus = to_bus(item(place, 0));
    home.download = std::make_shared<device::Download>(bus.bus, bus.shape);
  }
  std::shared_ptr<const FarStorage> storage = home.array(item(place, 1));
  std::shared_ptr<const FarStorage> elements = home.array(item(place, 2));
  if (!storage) {
    return home.views
        .try_emplace({elements.get(), 0, dtype, shape, Dims()}, far_values(dtype, shape, elements))
        .first->second;
  }
  const std::uint64_t offset = natural_at(place, 3);
  Dims strides = contiguous_strides(shape);
  for (std::size_t i = 0; elements && i < shape.size(); ++i) {
    if (shape[i] > 1) strides[i] = integer_of(item(item(place, 4), static_cast<Py_ssize_t>(i)));
  }
  return home.views
      .try_emplace({storage.get(), offset, dtype, shape, strides},
                   far_view(storage, offset, dtype, shape, strides, std::move(elements)))
      .first->second;
}

}  // namespace mstore::host
