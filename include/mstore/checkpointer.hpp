#pragma once

#include <chrono>
#include <cstddef>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "mstore/remote.hpp"

namespace mstore {

struct CheckpointerOptions {
  /// Prunes the store to this many versions and the tagged ones, and frees their bytes. At least 1. The
  /// remote is never pruned.
  std::optional<std::size_t> keep;
  /// Gets every version of the name, with its tags, before that can be pruned.
  std::optional<Remote> remote;
  /// How long `close` goes on trying a remote that is out.
  std::chrono::milliseconds patience{30000};
  /// See `CommitOptions::direct`. It suits a job that changes all of its tensors, and has no remote.
  bool direct = false;
};

/// Saves a job's checkpoints under one name, in the background.
///
/// `save` copies the tree into a buffer that is kept for the next time, so memory grows by one checkpoint.
/// Two threads of its own commit, prune, collect and push. What fails there is thrown once, by the next
/// call, which then does nothing else; warnings reach that call's `Monitor`.
///
/// The name is this job's alone. A save fails with `ConflictError` while another process's checkpointer is
/// saving under it, or if it has gained a version since the constructor or `latest`. A push does if the
/// remote's newest version is one that this job neither has nor got past by `latest`.
///
/// Calls are thread-safe. It is of no use in a forked child, which does not inherit the buffer. One that has
/// been moved from can only be assigned to or destroyed.
class MSTORE_API Checkpointer {
 public:
  /// Writes nothing. It asks the remote once: a refusal, as of a wrong key, is thrown, and an outage warns.
  Checkpointer(const Store& store, const std::string& name, const CheckpointerOptions& options = {});
  Checkpointer(Checkpointer&&) noexcept;
  Checkpointer& operator=(Checkpointer&&) noexcept;
  /// Closes it, and turns a failure into a warning.
  ~Checkpointer();

  /// Waits for the previous commit, and returns once the tree may change again. The future is ready when the
  /// version is durable in the store, with the id that `Store::save` would give.
  std::shared_future<Version> save(const Value& tree, const Attachments& attachments = {},
                                   const std::vector<std::string>& tags = {});
  /// Waits until all is committed, pushed, pruned and collected. It does not wait for an outage to end: it
  /// tries once more, and is false if a version is left unpushed.
  bool wait();
  /// The version to resume from, in the store. The remote's is pulled if it is newer, under the next number
  /// if its own is taken; otherwise whatever the remote lacks is pushed, in the background. In an outage it
  /// gives the store's with a warning, or throws if that has none.
  std::optional<Version> latest();
  /// As `wait`, but throws `RemoteError` if an outage outlasts the patience. Whatever it throws, the threads
  /// and the buffer are gone. If the `Monitor` throws, what was under way is given up.
  void close();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace mstore
