#include <atomic>
#include <chrono>
#include <future>
#include <system_error>
#include <vector>

#include "failure.hpp"
#include "host.hpp"
#include "monitoring.hpp"

namespace mstore::host {
namespace {

using Clock = std::chrono::steady_clock;

/// When a call last had to wait for the GIL, which a busy thread keeps for 5 ms at a time.
std::atomic<Clock::time_point> last_contention = Clock::time_point::min();

void take_gil_back(PyThreadState* thread) {
  const Clock::time_point asked = Clock::now();
  PyEval_RestoreThread(thread);
  if (Clock::now() - asked > std::chrono::milliseconds(2)) last_contention = asked;
}

bool gil_is_contended() {
  return last_contention.load() > Clock::now() - std::chrono::seconds(10);
}

/// False if the work has something to report, which only the caller's thread can pass on.
bool finishes_silently(const std::function<void()>& work) {
  struct HasReport {};
  const auto stop = [](const auto& /*report*/) { throw HasReport(); };
  try {
    const Monitor monitor(stop, stop);
    work();
    return true;
  } catch (...) {
    // An error comes again when the caller repeats the work.
    return false;
  }
}

void raise(const facade::Failure& failure) {
  const Value fields = Tuple{{failure.kind, Bytes(failure.message), failure.number, Bytes(failure.detail)}};
  const Object error(
      PyObject_CallObject(imported("mstore._errors", "from_native"), Object(from_value(fields))));
  PyErr_SetObject(type_of(error), error);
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
  PyErr_SetObject(type_of(exception_.get()), exception_.get());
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
  take_gil_back(thread);
  return attempt([&] {
    if (failure) std::rethrow_exception(failure);
    for (const std::string& message : warnings)
      call(imported("mstore._errors", "warn_of_loss"), Object(from_value(message)));
  });
}

bool call_briefly(const std::function<void()>& work) {
  if (!gil_is_contended()) return call_without_gil(work);
  std::future<bool> finished;
  try {
    finished = std::async(std::launch::async, finishes_silently, std::cref(work));
  } catch (const std::system_error&) {
    return call_without_gil(work);
  }
  const bool in_time = finished.wait_for(std::chrono::milliseconds(2)) == std::future_status::ready;
  if (in_time && finished.get()) return true;
  return call_without_gil([&] {
    if (in_time || !finished.get()) work();
  });
}

}  // namespace mstore::host
