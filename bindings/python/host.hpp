#pragma once

#include <functional>
#include <string>

#include "graph_facade.hpp"
#include "object.hpp"
#include "transfer/delivery.hpp"

// Python's side of the shared interface.
namespace mstore::host {

/// Its tensors keep their memory alive.
Value to_value(PyObject* object);
/// As `to_value`, with a name for a refusal to give.
Value to_member(const std::string& name, PyObject* object);
std::string to_text(PyObject* object);
facade::Path to_path(PyObject* object);
facade::Callback to_callback(PyObject* object);
/// From a function that takes a str and returns bytes.
Supply to_supply(PyObject* object);

/// A new reference. `loader` is a `mstore._loader.Loader`, which only a value with tensors needs.
PyObject* from_value(const Value& value, PyObject* loader = nullptr);
/// A new dict.
PyObject* from_instances(const facade::Instances& instances);

/// These return false with a Python exception set, if `work` throws.
bool attempt(const std::function<void()>& work);
/// Also passes on signals, progress and warnings. An `endless` call's warnings do not wait for it to return.
bool call_without_gil(const std::function<void()>& work, bool endless = false);
/// As `call_without_gil`, for work that changes nothing and is likely to take less than getting the GIL back
/// from a busy thread would. Beside one, it keeps the GIL for up to 2 ms while a second thread tries the
/// work.
bool call_briefly(const std::function<void()>& work);

}  // namespace mstore::host
