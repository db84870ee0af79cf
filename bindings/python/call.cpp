#include <vector>

#include "failure.hpp"
#include "host.hpp"
#include "monitoring.hpp"

namespace mstore::host {
namespace {

void raise(const facade::Failure& failure) {
  const Value fields = Tuple{{failure.kind, Bytes(failure.message), failure.number, Bytes(failure.detail)}};
  const Object error(
      PyObject_CallObject(imported("mstore._errors", "from_native"), Object(from_value(fields))));
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error);
}

/// Lets Ctrl-C stop a long call, and tells `mstore.progress`.
void heartbeat(const Progress& progress) {
  if (Py_IsInitialized() == 0) {
    if (progress.activity.starts_with("waiting") && ParkAtExit::any_parked_mid_call())
      throw ConflictError(
          "Python is exiting, and has stopped a daemon thread that may hold the store's lock");
    return;
  }
  const Gil gil;
  check(PyErr_CheckSignals());
  const Value fields = Tuple{{std::string(progress.activity), progress.done, progress.total}};
  const Object ignored(
      PyObject_CallObject(imported("mstore._progress", "report"), Object(from_value(fields))));
}

void warn_now(const std::string& message) {
  if (Py_IsInitialized() == 0) return;
  const Gil gil;
  call(imported("mstore._errors", "warn_each_time"), Object(from_value(message)));
}

}  // namespace

PyGILState_STATE Gil::take() {
  if (Py_IsInitialized() == 0 && PyGILState_GetThisThreadState() == nullptr) throw Error("Python is exiting");
  return PyGILState_Ensure();
}

void Object::drop(PyObject* object) {
  if (Py_IsInitialized() == 0) return;
  try {
    const Gil gil;
    Py_DECREF(object);
  } catch (const Error&) {
    // Python has just begun to exit.
  }
}

PythonError::PythonError() {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(value, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  exception_ = Object(value != nullptr ? value : PyObject_CallNoArgs(PyExc_SystemError)).share();
}

void PythonError::restore() const {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception_.get())), exception_.get());
}

bool attempt(const std::function<void()>& work) {
  const ParkAtExit parking;
  try {
    try {
      work();
      return true;
    } catch (const std::exception& error) {
      raise(facade::describe(error));
    }
  } catch (const PythonError& error) {
    error.restore();
  }
  return false;
}

bool call_without_gil(const std::function<void()>& work, bool endless) {
  std::vector<std::string> warnings;
  std::exception_ptr failure;
  const ParkAtExit parking;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    warnings = facade::monitored(work, heartbeat, endless ? warn_now : nullptr);
  } catch (const std::exception&) {
    failure = std::current_exception();
  } catch (const PythonError&) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  return attempt([&] {
    if (failure) std::rethrow_exception(failure);
    for (const std::string& message : warnings)
      call(imported("mstore._errors", "warn_of_loss"), Object(from_value(message)));
  });
}

}  // namespace mstore::host
