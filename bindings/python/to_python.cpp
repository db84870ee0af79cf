#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "device_facade.hpp"
#include "dlpack.hpp"
#include "host.hpp"
#include "numpy.hpp"
#include "packed_tensor.hpp"
#include "tensor/layout.hpp"
#include "tree/records.hpp"

namespace mstore::host {
namespace {

Object text(std::string_view value) {
  return Object(PyUnicode_DecodeUTF8(value.data(), static_cast<Py_ssize_t>(value.size()), "replace"));
}

Object bytes(std::string_view value) {
  return Object(PyBytes_FromStringAndSize(value.data(), static_cast<Py_ssize_t>(value.size())));
}

Object boolean(bool value) {
  return Object::borrow(value ? Py_True : Py_False);
}

Object code(DType dtype) {
  return integer(static_cast<std::int64_t>(dtype));
}

Object tuple_of(const Dims& dims) {
  Object tuple(PyTuple_New(static_cast<Py_ssize_t>(dims.size())));
  for (std::size_t i = 0; i < dims.size(); ++i)
    check(PyTuple_SetItem(tuple, static_cast<Py_ssize_t>(i), integer(dims[i]).release()));
  return tuple;
}

/// An object that keeps a buffer's memory alive.
Object owner_of(const Buffer& buffer) {
  auto held = std::make_unique<std::shared_ptr<const void>>(buffer.owner);
  Object capsule(PyCapsule_New(held.get(), nullptr, [](PyObject* self) {
    delete static_cast<std::shared_ptr<const void>*>(PyCapsule_GetPointer(self, nullptr));
  }));
  [[maybe_unused]] const auto* now_the_capsules = held.release();
  return capsule;
}

class Decoder {
 public:
  explicit Decoder(PyObject* loader) : loader_(loader) {
    if (loader == nullptr) return;
    framework_ = attribute(loader, "torch");
    cache_ = attribute(loader, "cache");
    to_jax_ = attribute(loader, "to_jax");
    moving_ = attribute(loader, "device") != Py_None;
  }

  Object decode(const Value& value) {
    return std::visit([&](const auto& held) { return make(held); }, value.variant());
  }

 private:
  /// How NumPy holds a dtype, for itself or on its way to torch.
  struct Carrier {
    Object numpy_dtype;
    /// Makes the torch tensor from such an array.
    Object to_torch;
    /// None, or what `_leaves.dlpack_route` gives.
    Object dlpack;
  };

  static Object leaves(const char* name) { return imported("mstore._leaves", name); }
  bool wants_torch(bool saved_as_torch) const {
    return framework_.get() == nullptr || framework_ == Py_None ? saved_as_torch : framework_ == Py_True;
  }

  static Object make(std::monostate /*none*/) { return Object::borrow(Py_None); }
  static Object make(bool value) { return boolean(value); }
  static Object make(std::int64_t value) { return integer(value); }
  static Object make(double value) { return Object(PyFloat_FromDouble(value)); }
  static Object make(const std::string& value) { return text(value); }
  static Object make(const Bytes& value) { return bytes(value.view()); }
  static Object make(const BigInt& value) { return call(leaves("integer_from"), bytes(value.bytes)); }
  static Object make(const Scalar& value) {
    return call(leaves("scalar_from"), code(value.dtype),
                bytes(text_of(std::span(value.bytes).first(info(value.dtype).size()))));
  }
  Object make(const DTypeValue& value) const {
    return call(leaves("dtype_from"), code(value.dtype), boolean(value.torch && wants_torch(true)));
  }

  Object make(const List& value) {
    Object list(PyList_New(0));
    for (const Value& element : value.items) check(PyList_Append(list, decode(element)));
    return list;
  }
  Object make(const Tuple& value) {
    Object list(PyList_New(0));
    for (const Value& element : value.items) check(PyList_Append(list, decode(element)));
    return Object(PyList_AsTuple(list));
  }
  Object make(const Dict& value) {
    if (const std::optional<RecordView> parts = view_record(value)) return object_from(*parts);
    Object dict = value.ordered || value.state_metadata ? call(ordered_dict_class()) : Object(PyDict_New());
    for (const Member& member : value.members) {
      check(PyObject_SetItem(dict, std::visit([](const auto& key) { return make(key); }, member.key),
                             decode(member.value)));
    }
    if (const Value* metadata = state_metadata_of(value))
      check(PyObject_SetAttrString(dict, "_metadata", decode(*metadata)));
    return dict;
  }
  Object object_from(const RecordView& parts) {
    if (restorer_.get() == nullptr) {
      const Object types = loader_ != nullptr ? attribute(loader_, "types") : Object::borrow(Py_None);
      restorer_ = call(imported("mstore._objects", "Restorer"), types, boolean(wants_torch(true)));
    }
    call(attribute(restorer_, "enter"), text(parts.type));
    const Object args(PyList_New(0));
    for (const Value& argument : parts.args) check(PyList_Append(args, decode(argument)));
    const Object keys(PyList_New(0));
    const Object values(PyList_New(0));
    for (std::size_t i = 0; i < parts.members.size(); ++i) {
      const auto own = [](const auto& key) { return make(key); };
      check(PyList_Append(
          keys, parts.keys[i] != nullptr ? decode(*parts.keys[i]) : std::visit(own, parts.members[i]->key)));
      check(PyList_Append(values, decode(parts.members[i]->value)));
    }
    return call(attribute(restorer_, "leave"), text(form_name(parts.form)), args,
                parts.state != nullptr ? decode(*parts.state) : Object::borrow(Py_None),
                integer(static_cast<std::int64_t>(parts.members_are)), keys, values);
  }
  Object make(const Composite& value) {
    return call(leaves("composite_from"), text(value.kind), make(value.parts), make(value.attrs),
                boolean(wants_torch(true)));
  }

  Object make(const TensorView& tensor) {
    if (moving_) {
      if (const auto* arrived = dynamic_cast<const facade::Arrived*>(tensor.reader().get()))
        return on_device(tensor, *arrived);
    }
    need_numpy();
    const bool torch = wants_torch(tensor.traits().torch);
    if (torch && !tensor.buffer().writable) {
      throw UnsupportedError(
          "torch crashes on writing to read-only memory; use mode='private', or framework='numpy'");
    }
    if (!tensor.buffer().shared || tensor.size() == 0) return fresh(tensor, torch);
    // Tied names give one object, in one call or in several.
    const TensorTraits traits = torch ? tensor.traits() : TensorTraits();
    const Object key(Py_BuildValue(
        "(nOOOiii)", reinterpret_cast<Py_ssize_t>(tensor.data()), code(tensor.dtype()).get(),
        tuple_of(tensor.shape()).get(), tuple_of(tensor.strides()).get(), static_cast<int>(torch),
        static_cast<int>(traits.parameter), static_cast<int>(traits.requires_grad)));
    return cached(key, [&] { return fresh(tensor, torch); });
  }

  Object on_device(const TensorView& tensor, const facade::Arrived& arrived) {
    const TensorTraits traits = tensor.traits();
    const Object key(Py_BuildValue("(Iii)", arrived.number, static_cast<int>(traits.parameter),
                                   static_cast<int>(traits.requires_grad)));
    return cached(key, [&] {
      const bool is_packed = info(tensor.dtype()).packed();
      const Dims shape = is_packed ? facade::packed_shape(tensor) : tensor.shape();
      Object made =
          call(attribute(loader_, "on_device"), integer(arrived.place.array),
               integer(static_cast<std::int64_t>(arrived.place.offset)), code(tensor.dtype()),
               tuple_of(shape), tuple_of(is_packed ? contiguous_strides(shape) : arrived.place.strides));
      if (!traits.parameter) return made;
      return call(leaves("parameter_from"), made, boolean(traits.requires_grad));
    });
  }

  template <typename Make>
  Object cached(PyObject* key, Make&& create) {
    if (PyObject* known = PyDict_GetItem(cache_, key)) return Object::borrow(known);
    Object created = create();
    // Another thread may have got in first while this one was in Python code.
    if (PyObject* known = PyDict_GetItem(cache_, key)) return Object::borrow(known);
    check(PyDict_SetItem(cache_, key, created));
    return created;
  }

  const Carrier& carrier(DType dtype, bool torch) {
    Carrier& found = carriers_.at(2 * static_cast<std::size_t>(dtype) + (torch ? 1 : 0));
    if (found.numpy_dtype.get() == nullptr) {
      const Object pair = call(leaves("carrier"), code(dtype), boolean(torch));
      found = {Object::borrow(item(pair, 0)), Object::borrow(item(pair, 1)),
               torch ? call(leaves("dlpack_route"), code(dtype)) : Object::borrow(Py_None)};
    }
    return found;
  }

  static Object array(const TensorView& tensor, PyObject* dtype, Object base) {
    std::array<npy_intp, limits::rank> strides;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    const std::int64_t size = info(tensor.dtype()).size();
    for (std::size_t i = 0; i < tensor.rank(); ++i)
      strides[i] = tensor.shape()[i] > 1 || tensor.strides()[i] >> 48 == 0 ? tensor.strides()[i] * size : 0;
    Object made(PyArray_NewFromDescr(&PyArray_Type, reinterpret_cast<PyArray_Descr*>(Py_NewRef(dtype)),
                                     static_cast<int>(tensor.rank()), tensor.shape().data(), strides.data(),
                                     const_cast<std::byte*>(tensor.data()),
                                     tensor.buffer().writable ? NPY_ARRAY_WRITEABLE : 0, nullptr));
    check(PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(made.get()), base.release()));
    return made;
  }

  /// The whole of a shared storage, as the one base of all its views.
  Object storage_array(const Buffer& buffer) {
    return cached(integer(reinterpret_cast<std::int64_t>(buffer.data)), [&] {
      const TensorView whole(buffer, 0, DType::uint8, {static_cast<std::int64_t>(buffer.size)});
      return array(whole, carrier(DType::uint8, false).numpy_dtype, owner_of(buffer));
    });
  }

  Object torch_over(const TensorView& view, const Carrier& how) {
    if (how.dlpack != Py_None && view.size() > 0)
      return call(item(how.dlpack, 0), dlpack_capsule(view, item(how.dlpack, 1)));
    // torch tells storages apart by address, so one owner serves a whole mapping.
    if (last_owner_.get() == nullptr || last_owned_ != view.buffer().owner) {
      last_owner_ = owner_of(view.buffer());
      last_owned_ = view.buffer().owner;
    }
    return call(how.to_torch, array(view, how.numpy_dtype, Object::borrow(last_owner_)));
  }

  Object fresh(const TensorView& tensor, bool torch) {
    const Carrier& how = carrier(tensor.dtype(), torch);
    std::optional<TensorView> adapted;
    if (info(tensor.dtype()).packed()) adapted = facade::packed_bytes(tensor);
    if (torch && std::ranges::any_of(tensor.strides(), [](std::int64_t stride) { return stride < 0; }))
      adapted = tensor.clone();
    const TensorView& view = adapted ? *adapted : tensor;
    const Buffer& buffer = view.buffer();
    if (!torch) {
      Object made = array(view, how.numpy_dtype, buffer.shared ? storage_array(buffer) : owner_of(buffer));
      if (to_jax_ == Py_None) return made;
      return call(to_jax_, made);
    }

    Object made = torch_over(view, how);
    if (buffer.shared || moving_) {
      const Object storage = buffer.shared ? storage_array(buffer) : Object::borrow(Py_None);
      made =
          call(attribute(loader_, "place"), made, storage, integer(static_cast<std::int64_t>(view.offset())));
    }
    if (!tensor.traits().parameter) return made;
    return call(leaves("become_parameter"), made, boolean(tensor.traits().requires_grad));
  }

  PyObject* loader_;
  Object framework_;
  Object cache_;
  Object to_jax_;
  Object restorer_;
  bool moving_ = false;
  std::vector<Carrier> carriers_ = std::vector<Carrier>(loader_ != nullptr ? 2 * dtypes().size() : 0);
  Object last_owner_;
  std::shared_ptr<const void> last_owned_;
};

}  // namespace

PyObject* from_value(const Value& value, PyObject* loader) {
  const CollectorPause pause;
  return Decoder(loader).decode(value).release();
}

}  // namespace mstore::host
