#include "device/bus_thread.hpp"

#include <system_error>

namespace mstore::device {

BusThread::~BusThread() {
  // A forked child would wait for a thread that it does not have.
  if (server_ && !server_->owner.is_this_process()) [[maybe_unused]]
    const Server* abandoned = server_.release();
}

void BusThread::run(const std::function<void()>& call) {
  try {
    if (!server_) server_ = std::make_unique<Server>();
  } catch (const std::system_error&) {
    // At the limit of threads.
    return call();
  }
  if (!server_->owner.is_this_process()) return call();
  // Not left in the task, whose end on that thread might then need a script's lock.
  std::exception_ptr failure;
  std::packaged_task<void()> task([&] {
    try {
      call();
    } catch (...) {
      failure = std::current_exception();
    }
  });
  const std::future<void> done = task.get_future();
  {
    const std::lock_guard lock(server_->mutex);
    server_->task = std::move(task);
  }
  server_->posted.notify_one();
  done.wait();
  if (failure) std::rethrow_exception(failure);
}

void BusThread::Server::serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex);
  while (posted.wait(lock, stop, [&] { return task.valid(); })) {
    std::packaged_task<void()> taken = std::move(task);
    lock.unlock();
    taken();
    lock.lock();
  }
}

}  // namespace mstore::device
