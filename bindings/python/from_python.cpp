#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "base/text.hpp"
#include "devices.hpp"
#include "dlpack_layout.hpp"
#include "host.hpp"
#include "numpy.hpp"
#include "tensor/converted_view.hpp"
#include "tensor/layout.hpp"
#include "tree/records.hpp"
#include "tree_walk.hpp"

namespace mstore::host {
namespace {

std::string_view bytes_in(PyObject* object) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  check(PyBytes_AsStringAndSize(object, &data, &size));
  return {data, static_cast<std::size_t>(size)};
}

constexpr const char* order_advice = "; check the order of the arguments";

bool is_path_like(PyObject* object) {
  return PyObject_HasAttrString(type_of(object), "__fspath__") != 0;
}

std::string type_name(PyObject* object) {
  return std::string(bytes_in(Object(PyUnicode_AsUTF8String(attribute(type_of(object), "__name__")))));
}

Dims dims_of(PyObject* tuple) {
  Dims dims(static_cast<std::size_t>(std::max<Py_ssize_t>(PyTuple_Size(tuple), 0)));
  for (std::size_t i = 0; i < dims.size(); ++i) dims[i] = integer_of(item(tuple, static_cast<Py_ssize_t>(i)));
  return dims;
}

bool are_all_str(PyObject* list) {
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    if (!PyUnicode_Check(PyList_GetItem(list, i))) return false;
  }
  return true;
}

Object values_under(PyObject* keys, PyObject* mapping) {
  Object values(PyList_New(0));
  for (Py_ssize_t i = 0; i < PyList_Size(keys); ++i)
    check(PyList_Append(values, Object(PyObject_GetItem(mapping, PyList_GetItem(keys, i)))));
  return values;
}

/// What reading a torch tensor needs, looked up once for each tree.
struct Torch {
  explicit Torch(PyObject* module)
      : tensor(attribute(module, "Tensor")),
        parameter(attribute(attribute(module, "nn"), "Parameter")),
        strided(attribute(module, "strided")),
        flags_of(Object::borrow(Py_None)) {
    const Object core = attribute(module, "_C");
    if (PyObject_HasAttrString(core, "_get_tensor_metadata") != 0)
      flags_of = attribute(core, "_get_tensor_metadata");
  }

  static Object name(const char* text) { return Object(PyUnicode_InternFromString(text)); }

  Object tensor, parameter, strided;
  /// What `torch.save` asks for the conjugate and negative bits. It is private, so it may be None.
  Object flags_of;
  Object dtype = name("dtype"), layout = name("layout"), is_cpu = name("is_cpu"),
         is_nested = name("is_nested"), shape = name("shape"), requires_grad = name("requires_grad"),
         stride = name("stride"), data_ptr = name("data_ptr"), storage_offset = name("storage_offset"),
         is_conj = name("is_conj"), is_neg = name("is_neg"), untyped_storage = name("untyped_storage"),
         nbytes = name("nbytes");
  LayoutReader layouts{tensor};
};

Object get(PyObject* object, PyObject* name) {
  return Object(PyObject_GetAttr(object, name));
}

Object method(PyObject* object, PyObject* name) {
  return Object(PyObject_CallMethodObjArgs(object, name, nullptr));
}

/// What a torch tensor said of itself.
struct DenseTensor {
  Object storage;
  DType dtype;
  Conversion how;
  Dims shape;
  Dims strides;
  /// Bytes of the storage before the first element.
  std::int64_t lead = 0;
  /// Another thread gave it other data meanwhile, so the fields may not belong together.
  bool rebound = false;
  /// The storage's memory; null until it has been asked for.
  const std::byte* base = nullptr;
  std::int64_t room = 0;
};

class Encoder : facade::TreeWalk {
 public:
  Value encode(PyObject* object) {
    count_value();
    if (object == Py_None) return {};
    if (PyBool_Check(object)) return object == Py_True;
    if (PyLong_CheckExact(object)) return whole_number(object);
    if (PyFloat_CheckExact(object)) return PyFloat_AsDouble(object);
    if (PyUnicode_CheckExact(object)) return text(object);
    if (PyBytes_CheckExact(object)) return Bytes(bytes_in(object), keep(object));
    if (const Object record = container_record(object); record != Py_None) return lowered(record);
    if (PyDict_Check(object)) return dict(object);
    if (PyList_Check(object)) return List{items(object)};
    if (PyTuple_Check(object)) return Tuple{items(object)};
    need_numpy();
    if (PyArray_CheckExact(object)) return array(reinterpret_cast<PyArrayObject*>(object));
    if (std::optional<TensorView> tensor = torch_tensor(object)) return std::move(*tensor);
    return lowered(object);
  }

  Value child(const Key& key, PyObject* object) {
    return descend(key, [&] { return encode(object); });
  }

 private:
  /// Another thread may drop the object from its container while the save runs.
  const std::shared_ptr<PyObject>& keep(PyObject* object) {
    if (!kept_) kept_ = Object(PyList_New(0)).share();
    check(PyList_Append(kept_.get(), object));
    return kept_;
  }

  /// Calls a function of `mstore._leaves`, which refuses a value with a `TypeError`.
  Object ask(const char* function, PyObject* argument) {
    PyObject* result = PyObject_CallFunctionObjArgs(imported("mstore._leaves", function), argument, nullptr);
    if (result != nullptr || PyErr_ExceptionMatches(PyExc_TypeError) == 0) return Object(result);
    refuse(to_text(Object(PyObject_Str(PythonError().get()))));
  }

  /// None, unless it is one of the few subclasses of dict and tuple that a load makes again.
  Object container_record(PyObject* object) const {
    const bool is_subclass =
        (PyDict_Check(object) && !PyDict_CheckExact(object) && type_of(object) != ordered_dict_class()) ||
        (PyTuple_Check(object) && !PyTuple_CheckExact(object));
    // What reads a composite's shape takes a torch.Size for the tuple that it is.
    if (!is_subclass || in_composite_) return Object::borrow(Py_None);
    return call(imported("mstore._objects", "container_record"), object);
  }

  std::string text(PyObject* object) const {
    Py_ssize_t size = 0;
    const char* data = PyUnicode_AsUTF8AndSize(object, &size);
    if (data == nullptr) {
      PyErr_Clear();
      refuse("a string holds a lone surrogate, which UTF-8 cannot; save it as bytes");
    }
    return {data, static_cast<std::size_t>(size)};
  }

  Value whole_number(PyObject* object) {
    int overflow = 0;
    const std::int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow == 0) return value;
    return BigInt{std::string(bytes_in(ask("integer_bytes", object)))};
  }

  std::vector<Value> items(PyObject* sequence) {
    const Object snapshot(PySequence_Tuple(sequence));
    std::vector<Value> values;
    values.reserve(static_cast<std::size_t>(PyTuple_Size(snapshot)));
    for (Py_ssize_t i = 0; i < PyTuple_Size(snapshot); ++i)
      values.push_back(child(std::int64_t{i}, item(snapshot, i)));
    return values;
  }

  std::vector<std::pair<Value, Value>> pairs(PyObject* object) {
    // A subclass may keep an order or values of its own, and its `keys` may be one of its members.
    const Object keys(PySequence_List(object));
    const Object values = values_under(keys, object);
    std::vector<std::pair<Value, Value>> all;
    all.reserve(static_cast<std::size_t>(PyList_Size(keys)));
    for (Py_ssize_t i = 0; i < PyList_Size(keys); ++i) {
      PyObject* given = PyList_GetItem(keys, i);
      Value key = PyUnicode_Check(given)     ? text(given)
                  : PyLong_CheckExact(given) ? whole_number(given)
                                             : child(std::string("@keys"), given);
      Value value = child(key_label(key), PyList_GetItem(values, i));
      all.emplace_back(std::move(key), std::move(value));
    }
    return all;
  }

  Dict dict(PyObject* object) {
    std::optional<Value> state_metadata;
    const bool ordered = PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(ordered_dict_class()));
    if (ordered) {
      // Not by getattr: some subclasses make up a value for any attribute.
      const Object attributes(PyObject_GenericGetDict(object, nullptr));
      if (PyObject* metadata = PyDict_GetItemString(attributes, "_metadata"))
        state_metadata = child(std::string("_metadata"), Object::borrow(metadata));
    }
    const Object keys(PySequence_List(object));
    if (!are_all_str(keys)) return dict_of(pairs(object), ordered, std::move(state_metadata));
    // The usual case, with no list of pairs in between.
    const Object values = values_under(keys, object);
    Dict made = dict_of({}, ordered, std::move(state_metadata));
    made.members.reserve(static_cast<std::size_t>(PyList_Size(keys)));
    for (Py_ssize_t i = 0; i < PyList_Size(keys); ++i) {
      Member& member = made.members.emplace_back(Member{text(PyList_GetItem(keys, i)), {}});
      member.value = child(member.key, PyList_GetItem(values, i));
    }
    return made;
  }

  /// Empty for a torch dtype that no dense tensor of ours has.
  std::optional<DType> dtype(PyObject* object) {
    const auto known = dtypes_.find(object);
    if (known != dtypes_.end()) return known->second;
    const Object code = ask("dtype_code", object);
    keep(object);
    return dtypes_[object] =
               code == Py_None ? std::nullopt : std::optional(static_cast<DType>(integer_of(code)));
  }

  /// One reader for each distinct view, so that ties survive.
  TensorView converted(PyObject* owner, const void* data, DType type, const Dims& shape,
                       const Dims& byte_strides, Conversion how) {
    const auto identity =
        std::tuple(data, type, shape, byte_strides, how.swap_bytes, how.conjugate, how.negate);
    const auto known = converted_.find(identity);
    if (known != converted_.end()) return known->second;
    return converted_.emplace(identity, converted_view(data, type, shape, byte_strides, how, keep(owner)))
        .first->second;
  }

  TensorView array(PyArrayObject* source) {
    auto* object = reinterpret_cast<PyObject*>(source);
    // Looking a dtype up lets other threads run, and they may set the array's `dtype` or `shape`.
    const Object numpy_dtype = Object::borrow(reinterpret_cast<PyObject*>(PyArray_DESCR(source)));
    const bool swapped = PyArray_ISBYTESWAPPED(source);
    Dims shape(PyArray_DIMS(source), PyArray_DIMS(source) + PyArray_NDIM(source));
    Dims strides(PyArray_STRIDES(source), PyArray_STRIDES(source) + PyArray_NDIM(source));
    const DType type = dtype(numpy_dtype).value_or(DType::uint8);
    const std::int64_t size = info(type).size();
    bool whole = true;
    for (std::size_t i = 0; i < shape.size(); ++i) whole &= shape[i] <= 1 || strides[i] % size == 0;
    if (!whole || swapped)
      return converted(object, PyArray_DATA(source), type, shape, strides, {.swap_bytes = swapped});
    for (std::int64_t& stride : strides) stride /= size;
    PyObject* base = object;
    while (PyArray_Check(base) && PyArray_BASE(reinterpret_cast<PyArrayObject*>(base)) != nullptr) {
      base = PyArray_BASE(reinterpret_cast<PyArrayObject*>(base));
    }
    if (PyMemoryView_Check(base)) {
      if (const Object viewed = attribute(base, "obj"); viewed != Py_None) base = viewed;
    }
    return TensorView::borrow(PyArray_DATA(source), type, std::move(shape), std::move(strides), keep(object),
                              base);
  }

  /// A dense tensor in main memory; any other is for `lowered`.
  std::optional<TensorView> torch_tensor(PyObject* object) {
    if (!torch_) {
      PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
      if (module == nullptr || module == Py_None) return {};
      torch_.emplace(module);
    }
    PyObject* const kind = type_of(object);
    if (kind != torch_->tensor && kind != torch_->parameter) return {};
    std::optional<DenseTensor> tensor = read_dense(object);
    // `.data` is a copy that no other thread has, but making one of every tensor would slow a save.
    if (tensor && tensor->rebound) tensor = read_dense(attribute(object, "data"));
    if (!tensor) return {};
    TensorView view = view_of(std::move(*tensor));
    const bool parameter = kind == torch_->parameter;
    view.set_traits({true, parameter, parameter && get(object, torch_->requires_grad) == Py_True});
    return view;
  }

  /// It keeps the GIL, which a busy thread would take for 5 ms each time that `is_neg` let go of it.
  bool may_have_flags(PyObject* object) const {
    if (torch_->flags_of == Py_None) return true;
    PyObject* flags = PyObject_CallFunctionObjArgs(torch_->flags_of, object, nullptr);
    if (flags != nullptr || PyErr_ExceptionMatches(PyExc_RuntimeError) == 0)
      return PyDict_Size(Object(flags)) != 0;
    // torch refuses a tensor of zeros that has no storage, and `view_of` will too.
    PyErr_Clear();
    return true;
  }

  std::optional<DenseTensor> read_dense(PyObject* object) {
    const Torch& torch = *torch_;
    if (get(object, torch.is_cpu) != Py_True || get(object, torch.layout).get() != torch.strided ||
        get(object, torch.is_nested) == Py_True) {
      return {};
    }
    const Object torch_dtype = get(object, torch.dtype);
    const std::optional<DType> type = dtype(torch_dtype);
    if (!type) return {};
    DenseTensor tensor{.storage = method(object, torch.untyped_storage), .dtype = *type};
    if (may_have_flags(object)) {
      // These two let other threads run, so they come before the layout, which is read in one go.
      tensor.how.conjugate = method(object, torch.is_conj) == Py_True;
      tensor.how.negate = method(object, torch.is_neg) == Py_True;
    }
    if (read_layout_at_once(object, tensor) && get(object, torch.dtype).get() == torch_dtype) return tensor;
    tensor.base = nullptr;
    tensor.shape = dims_of(get(object, torch.shape));
    tensor.strides = dims_of(method(object, torch.stride));
    tensor.lead = integer_of(method(object, torch.storage_offset)) * info(*type).size();
    tensor.rebound = method(object, torch.untyped_storage).get() != tensor.storage ||
                     get(object, torch.dtype).get() != torch_dtype || get(object, torch.is_cpu) != Py_True;
    return tensor;
  }

  /// False if torch cannot, or if the tensor no longer starts in its `storage`.
  bool read_layout_at_once(PyObject* object, DenseTensor& tensor) const {
    if (info(tensor.dtype).packed()) return false;
    const std::optional<LayoutReader::Layout> layout = torch_->layouts.read(object);
    if (!layout) return false;
    tensor.shape.assign(layout->shape.begin(), layout->shape.end());
    tensor.strides.assign(layout->strides.begin(), layout->strides.end());
    locate_storage(tensor);
    tensor.lead =
        reinterpret_cast<std::intptr_t>(layout->first) - reinterpret_cast<std::intptr_t>(tensor.base);
    return tensor.lead >= 0 && tensor.lead < tensor.room;
  }

  void locate_storage(DenseTensor& tensor) const {
    tensor.base = static_cast<const std::byte*>(PyLong_AsVoidPtr(method(tensor.storage, torch_->data_ptr)));
    tensor.room = integer_of(method(tensor.storage, torch_->nbytes));
  }

  /// The view holds the storage: `tensor.data = ...` and `module.half()` free it while the tensor lives.
  TensorView view_of(DenseTensor tensor) {
    auto& [storage, type, how, shape, strides, lead, rebound, base, room] = tensor;
    const bool empty = std::ranges::count(shape, 0) > 0;
    if (!empty) {
      if (base == nullptr) locate_storage(tensor);
      const std::optional<Extent> extent =
          checked_extent(info(type).packed() ? DType::uint8 : type, shape, strides);
      // Sharded training resizes a storage under its tensors.
      if (base == nullptr || (extent && lead + extent->high > room))
        refuse("its storage has been freed or shrunk");
    }
    const std::byte* data = empty ? nullptr : base + lead;
    if (info(type).packed()) {
      if (shape.empty() || !is_contiguous(shape, strides))
        refuse("a packed tensor must be contiguous, with at least one dimension");
      // torch counts pairs of 4-bit floats.
      shape.back() *= 2;
      strides.clear();
    }
    if (!how.conjugate && !how.negate)
      return TensorView::borrow(data, type, std::move(shape), std::move(strides), keep(storage), base);
    for (std::int64_t& stride : strides) stride *= info(type).size();
    return converted(storage, data, type, shape, strides, how);
  }

  Value composite(PyObject* parts) {
    const bool outer = std::exchange(in_composite_, true);
    Composite made{text(item(parts, 1)), dict(item(parts, 2)), dict(item(parts, 3))};
    in_composite_ = outer;
    if (!is_keyed_plainly(made.parts) || !is_keyed_plainly(made.attrs))
      refuse("a composite has a key that is neither a str nor a 64-bit int");
    return made;
  }

  Value record(PyObject* parts) {
    const std::string form = text(item(parts, 2));
    const std::optional<Record::Form> known = form_named(form);
    if (!known)
      refuse(cat("a record has no form ", quote(form), "; choose 'object', 'call', 'name' or 'module'"));
    Record made{.type = text(item(parts, 1)), .form = *known};
    made.args = descend(std::string("@args"), [&] { return List{items(item(parts, 3))}; }).as<List>().items;
    PyObject* state = item(parts, 4);
    made.state = PyDict_CheckExact(state) ? dict(state) : child(std::string("@state"), state);
    if (PyObject* contents = item(parts, 5); PyDict_Check(contents)) {
      made.pairs = pairs(contents);
    } else if (contents != Py_None) {
      made.items = items(contents);
    }
    return record_value(std::move(made));
  }

  /// The rarer leaves, as `mstore._leaves.lower` describes them.
  Value lowered(PyObject* object) {
    const Object parts = ask("lower", object);
    keep(parts);
    const std::string kind = text(item(parts, 0));
    if (kind == "value") return encode(item(parts, 1));
    if (kind == "composite") return composite(parts);
    if (kind == "record") return record(parts);
    const auto type = static_cast<DType>(integer_of(item(parts, 1)));
    if (kind == "dtype") return DTypeValue{type, item(parts, 2) == Py_True};
    if (kind == "scalar") {
      Scalar scalar{type};
      bytes_in(item(parts, 2)).copy(reinterpret_cast<char*>(scalar.bytes.data()), scalar.bytes.size());
      return scalar;
    }
    TensorView view = on_devices_.view_of(item(parts, 3), item(parts, 4), type, dims_of(item(parts, 2)));
    view.set_traits({true, item(parts, 5) == Py_True, item(parts, 6) == Py_True});
    return view;
  }

  std::shared_ptr<PyObject> kept_;
  bool in_composite_ = false;
  std::optional<Torch> torch_;
  std::unordered_map<PyObject*, std::optional<DType>> dtypes_;
  std::map<std::tuple<const void*, DType, Dims, Dims, bool, bool, bool>, TensorView> converted_;
  DeviceTensors on_devices_;
};

}  // namespace

Value to_value(PyObject* object) {
  const CollectorPause pause;
  return Encoder().encode(object);
}

Value to_member(const std::string& name, PyObject* object) {
  return Encoder().child(name, object);
}

std::string to_text(PyObject* object) {
  if (!PyUnicode_Check(object)) {
    throw ArgumentError(cat("a name must be a str, not ", type_name(object),
                            is_path_like(object) ? "; load_file and open_file take paths" : order_advice));
  }
  // A lone surrogate gets through, for the library to refuse as it does any other bad name.
  return std::string(bytes_in(Object(PyUnicode_AsEncodedString(object, "utf-8", "surrogatepass"))));
}

facade::Path to_path(PyObject* object) {
  if (!PyUnicode_Check(object) && !PyBytes_Check(object) && !is_path_like(object))
    throw ArgumentError(cat("a path must be a str or a Path, not ", type_name(object), order_advice));
  PyObject* bytes = nullptr;
  PyUnicode_FSConverter(object, static_cast<void*>(&bytes));
  return {std::string(bytes_in(Object(bytes)))};
}

}  // namespace mstore::host
