#include "checkpoint_facade.hpp"

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "api/plain.hpp"
#include "base/report.hpp"
#include "options.hpp"

namespace mstore::facade {
namespace {

CheckpointerOptions for_checkpointing(const RemoteHandle* remote, const Value& options) {
  return Options::read(options, [&](const Options& given) {
    CheckpointerOptions chosen{given.count("keep")};
    if (remote != nullptr) chosen.remote = remote->remote();
    chosen.patience = given.duration("patience").value_or(chosen.patience);
    chosen.direct = given.flag("direct");
    return chosen;
  });
}

}  // namespace

bool SaveHandle::is_done() const {
  return future_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

Value SaveHandle::result(bool interruptible) const {
  if (!owner_.is_this_process() && !is_done())
    throw ConflictError("this save belongs to the process that forked this one");
  while (interruptible && future_.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready)
    report_progress({"waiting for a checkpoint"});
  return plain(future_.get());
}

CheckpointerHandle::CheckpointerHandle(const StoreHandle& store, const std::string& name,
                                       const RemoteHandle* remote, const Value& options)
    : checkpointer_(store.store(), name, for_checkpointing(remote, options)) {}

SaveHandle* CheckpointerHandle::begin_save(const Value& tree, const Value& metadata, const Value& options) {
  const auto [attachments, tags] = Options::read(options, [&](const Options& given) {
    return std::pair{given.attachments(metadata), Options::strings(given["tags"], "tags")};
  });
  return new SaveHandle(checkpointer_.save(tree, attachments, tags));
}

bool CheckpointerHandle::wait_for_all() {
  return checkpointer_.wait();
}

Value CheckpointerHandle::latest() {
  return plain(checkpointer_.latest());
}

void CheckpointerHandle::close() {
  checkpointer_.close();
}

void fail_at_exit() {
  // A child that is forked later inherits the handler, and not the failure.
  static std::atomic<pid_t> failed_process = 0;
  if (failed_process.exchange(::getpid()) != 0) return;
  std::atexit([] {
    if (failed_process != ::getpid()) return;
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  });
}

}  // namespace mstore::facade
