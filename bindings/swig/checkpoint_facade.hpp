#pragma once

#ifdef SWIG
// clang-format off
%newobject begin_save;
// clang-format on
#else
#include "base/fork.hpp"
#include "place_facade.hpp"
#endif

namespace mstore {
namespace facade {

/// A checkpoint on its way into the store.
class SaveHandle {
 public:
#ifndef SWIG
  explicit SaveHandle(std::shared_future<Version> future) : future_(std::move(future)) {}
#endif

  bool is_done() const;
  /// Waits for the version. Unless it is `interruptible`, the script is not called meanwhile.
  Value result(bool interruptible) const;

 private:
  SaveHandle();
  std::shared_future<Version> future_;
  Owner owner_;
};

class CheckpointerHandle {
 public:
  /// `remote` may be null.
  CheckpointerHandle(const StoreHandle& store, const std::string& name, const RemoteHandle* remote,
                     const Value& options);

  SaveHandle* begin_save(const Value& tree, const Value& metadata, const Value& options);
  bool wait_for_all();
  Value latest();
  void close();

 private:
  Checkpointer checkpointer_;
};

/// Makes this process's exit status 1, which a Python exit handler cannot.
void fail_at_exit();

}  // namespace facade
}  // namespace mstore
