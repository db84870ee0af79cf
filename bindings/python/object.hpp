#pragma once

#include <Python.h>

#include <memory>
#include <utility>

#include "parking.hpp"

// Owned references and exceptions over Python's C API. Everything here needs the GIL, unless it says not.
namespace mstore::host {

/// Takes the GIL for a scope, on any thread. Throws if Python is exiting and does not know the thread.
class Gil {
 public:
  Gil() : state_(take()) {}
  Gil(const Gil&) = delete;
  Gil& operator=(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  static PyGILState_STATE take();

  ParkAtExit parking_{ParkAtExit::mid_call};
  PyGILState_STATE state_;
};

/// The Python exception that is set, carried through C++ frames and across threads.
class PythonError {
 public:
  PythonError();
  void restore() const;
  PyObject* get() const { return exception_.get(); }

 private:
  std::shared_ptr<PyObject> exception_;
};

class Object {
 public:
  Object() = default;
  /// Takes a new reference. Null means that a call failed.
  explicit Object(PyObject* result) : object_(result) {
    if (result == nullptr) throw PythonError();
  }
  static Object borrow(PyObject* object) { return Object(Py_NewRef(object)); }
  Object(Object&& other) noexcept : object_(other.release()) {}
  Object& operator=(Object&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Object() { Py_XDECREF(object_); }

  operator PyObject*() const { return object_; }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

  /// An owner that may be dropped on any thread, with or without the GIL, even after Python has gone.
  std::shared_ptr<PyObject> share() && { return {release(), drop}; }

 private:
  static void drop(PyObject* object);

  PyObject* object_ = nullptr;
};

/// The collector would walk every new tensor or storage again and again, and none of them is garbage.
class CollectorPause {
 public:
  CollectorPause() : was_enabled_(PyGC_Disable() != 0) {}
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  bool was_enabled_;
};

inline void check(int status) {
  if (status < 0) throw PythonError();
}

inline Object attribute(PyObject* object, const char* name) {
  return Object(PyObject_GetAttrString(object, name));
}

template <typename... Arguments>
Object call(PyObject* function, const Arguments&... arguments) {
  return Object(PyObject_CallFunctionObjArgs(function, static_cast<PyObject*>(arguments)..., nullptr));
}

/// A name from one of the package's modules.
inline Object imported(const char* module, const char* name) {
  return attribute(Object(PyImport_ImportModule(module)), name);
}

inline PyObject* type_of(PyObject* object) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object));
}

inline PyObject* ordered_dict_class() {
  // Not a static's initialiser: an import can let go of the GIL, which would deadlock with its guard.
  static PyObject* found = nullptr;
  if (found == nullptr) found = imported("collections", "OrderedDict").release();
  return found;
}

inline Object integer(std::int64_t value) {
  return Object(PyLong_FromLongLong(value));
}

inline std::int64_t integer_of(PyObject* object) {
  const std::int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

inline PyObject* item(PyObject* tuple, Py_ssize_t index) {
  PyObject* found = PyTuple_GetItem(tuple, index);
  if (found == nullptr) throw PythonError();
  return found;
}

}  // namespace mstore::host
