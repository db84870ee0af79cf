#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

#include "base/fork.hpp"

namespace mstore::device {

/// Makes all of a bus's calls on one thread. A save's threads last for one batch each, and a framework sets
/// up much for every thread that it meets: a device's context, or a whole OpenMP team.
class BusThread {
 public:
  BusThread() = default;
  BusThread(const BusThread&) = delete;
  BusThread& operator=(const BusThread&) = delete;
  /// The thread is idle by then, and so needs no lock of a script's to end.
  ~BusThread();

  /// Waits for the call, and throws what it does. One caller at a time.
  void run(const std::function<void()>& call);

 private:
  struct Server {
    void serve(const std::stop_token& stop);

    const Owner owner;
    std::mutex mutex;
    std::condition_variable_any posted;
    std::packaged_task<void()> task;
    /// Last, so that it ends first.
    std::jthread thread{[this](const std::stop_token& stop) { serve(stop); }};
  };

  std::unique_ptr<Server> server_;
};

}  // namespace mstore::device
