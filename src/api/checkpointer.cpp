#include "mstore/checkpointer.hpp"

#include <algorithm>
#include <utility>

#include "api/remote_access.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "checkpoint/backup.hpp"
#include "checkpoint/job_history.hpp"
#include "checkpoint/workers.hpp"
#include "store/transaction.hpp"

namespace mstore {

/// A caller fills the buffer. The *saver* thread commits it, prunes and collects. The *pusher* thread follows
/// the store's history, so a slow remote holds up no save.
class Checkpointer::State {
 public:
  State(Store store, std::string name, const CheckpointerOptions& options)
      : store_(std::move(store)),
        name_(std::move(name)),
        keep_(options.keep),
        direct_(options.direct),
        patience_(std::min<std::chrono::milliseconds>(options.patience, std::chrono::hours(24 * 365))),
        history_(store_.path(), name_) {
    if (keep_ == 0U) throw ArgumentError("'keep' is 0, which would prune every checkpoint; give 1 or more");
    if (options.remote) backup_.emplace(store_.path(), name_, RemoteAccess::shared_client(*options.remote));
    if (backup_) check_remote();
    workers_.start([this] { run_saver(); });
    if (backup_) workers_.start([this] { run_pusher(); });
  }

  bool is_in_this_process() const { return owner_.is_this_process(); }

  std::shared_future<Version> save(const Value& tree, const Attachments& attachments,
                                   const std::vector<std::string>& tags) {
    check_commit(name_, {tags});
    const Turn turn(*this, [&] { return !pending_; });
    workers_.deliver_news();
    auto pending = std::make_unique<Pending>(tree, attachments, tags);
    pending->capture.copy_into(buffer_);
    std::shared_future<Version> future = pending->promise.get_future();
    const Lock lock = workers_.lock();
    pending_ = std::move(pending);
    return future;
  }

  bool wait() {
    Lock lock = enter();
    workers_.await(lock, [&] { return is_idle(); });
    if (outage_) try_remote_again(lock);
    const bool is_pushed = !is_behind_;
    lock.unlock();
    workers_.deliver_news();
    return is_pushed;
  }

  std::optional<Version> latest() {
    const Turn turn(*this, [&] { return is_saver_idle(); });
    workers_.deliver_news();
    try {
      if (backup_ && !backup_->pull_if_newer()) ask_for_push(workers_.lock());
    } catch (const Error& error) {
      // To start afresh for want of an answer would lose the run.
      if (!backup_->may_pass(error) || history_if_any(StoreDirectory(store_.path()), name_).size() == 0)
        throw;
      report_warning(cat("resuming ", quote(name_), " from the store, since ", quote(backup_->location()),
                         " cannot be asked for a newer checkpoint: ", error.what()));
    }
    return history_.catch_up();
  }

  void close() {
    {
      Lock lock = enter();
      workers_.await(lock, [&] { return caller_ == std::thread::id(); });
      if (std::exchange(is_closed_, true)) return;
    }
    try {
      finish();
    } catch (...) {
      shut_down();
      throw;
    }
    shut_down();
    workers_.deliver_news();
    if (!outage_) return;
    throw RemoteError(cat("the last checkpoints of ", quote(name_), " are in ", quote(store_.path().string()),
                          " but not in ", quote(backup_->location()),
                          "; push them, or resume on this host: ", outage_->what()),
                      outage_->status(), outage_->code());
  }

 private:
  using Lock = Workers::Lock;
  using Clock = Workers::Clock;

  struct Pending {
    Pending(const Value& tree, const Attachments& attachments, std::vector<std::string> given_tags)
        : capture(tree, attachments), tags(std::move(given_tags)) {}

    Capture capture;
    std::vector<std::string> tags;
    std::promise<Version> promise;
  };

  /// One caller's use of the buffer or the history. None is held while it waits, so that a signal handler
  /// can save from there.
  class Turn {
   public:
    Turn(State& state, const std::function<bool()>& ready) : state_(state) {
      Lock lock = state.enter();
      state.workers_.await(
          lock, [&] { return state.is_closed_ || (state.caller_ == std::thread::id() && ready()); });
      if (state.is_closed_) throw ArgumentError(cat(state.subject(), " is closed"));
      state.caller_ = std::this_thread::get_id();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      const Lock lock = state_.workers_.lock();
      state_.caller_ = {};
      state_.workers_.notify();
    }

   private:
    State& state_;
  };

  std::string subject() const { return cat("the checkpointer of ", quote(name_)); }

  /// The process is checked first: in a forked child, the mutex may be held by a thread that is not there.
  Lock enter() {
    if (!is_in_this_process())
      throw ConflictError(cat(subject(), " belongs to the process that forked this one; make another here"));
    Lock lock = workers_.lock();
    if (caller_ == std::this_thread::get_id())
      throw ArgumentError(cat(subject(), " is in the middle of another call"));
    return lock;
  }

  bool is_saver_idle() const { return !pending_ && !is_upkeep_due_ && !is_in_upkeep_; }
  bool is_idle() const {
    return workers_.is_stopping() || (is_saver_idle() && !is_push_due_ && !is_pushing_);
  }

  void ask_for_push(const Lock& /*lock*/) {
    is_push_due_ = is_behind_ = true;
    workers_.notify();
  }

  void try_remote_again(Lock& lock) {
    ask_for_push(lock);
    workers_.await(lock, [&] { return is_idle(); });
  }

  void finish() {
    Lock lock = workers_.lock();
    workers_.await(lock, [&] { return is_idle(); });
    for (const Clock::time_point end = Clock::now() + patience_; outage_;) {
      try_remote_again(lock);
      if (Clock::now() >= end) break;
      const Clock::time_point next = std::min(end, Clock::now() + shortest_retry);
      workers_.await(lock, [&] { return !outage_ || Clock::now() >= next; });
    }
    // For a gc that found the store busy.
    is_upkeep_due_ = true;
    workers_.notify();
    workers_.await(lock, [&] { return is_idle(); });
  }

  void shut_down() {
    workers_.stop();
    buffer_.release();
    history_.release();
    const Lock lock = workers_.lock();
    if (pending_) pending_->promise.set_exception(given_up());
    pending_.reset();
  }

  std::exception_ptr given_up() const {
    return std::make_exception_ptr(Error(cat(subject(), " was stopped before it had saved this checkpoint")));
  }

  /// Runs a step of a worker, and keeps its failure for the next call.
  std::exception_ptr attempt(const std::function<void()>& step) {
    try {
      step();
      return nullptr;
    } catch (const Cancelled&) {
      return given_up();
    } catch (...) {
      workers_.note_failure(workers_.lock(), std::current_exception());
      return std::current_exception();
    }
  }

  void run_saver() {
    Lock lock = workers_.lock();
    const auto has_work = [&] { return pending_ || (is_upkeep_due_ && caller_ == std::thread::id()); };
    while (workers_.sleep_until(lock, has_work)) {
      is_upkeep_due_ = false;
      is_in_upkeep_ = true;
      Pending* const pending = pending_.get();
      lock.unlock();
      if (pending != nullptr) {
        commit(*pending);
      } else {
        attempt([&] { prune(); });
      }
      attempt([&] { collect(); });
      lock.lock();
      is_in_upkeep_ = false;
      workers_.notify();
    }
  }

  void commit(Pending& pending) {
    Version version;
    const std::exception_ptr failure =
        attempt([&] { version = history_.commit(pending.capture, pending.tags, direct_); });
    if (!failure && backup_) ask_for_push(workers_.lock());
    attempt([&] { prune(); });
    const Lock lock = workers_.lock();
    failure ? pending.promise.set_exception(failure) : pending.promise.set_value(std::move(version));
    pending_.reset();
    workers_.notify();
  }

  void prune() {
    if (!history_.has_committed()) return;
    std::uint64_t spared_from = UINT64_MAX;
    if (backup_) {
      const Backup::Standing standing = backup_->standing();
      // The last that was pushed stays too: it is the next push's base, and shows the remote to be this
      // job's.
      spared_from = standing.pushed_through;
      // So that the two sides number alike again, after a run that was left behind has been pushed.
      history_.reserve_numbers(standing.remote_counter);
    }
    if (keep_ && history_.prune(*keep_, spared_from)) has_garbage_ = true;
  }

  /// A gc that waits holds up the store's other writers, so it does only if it has been put off before.
  void collect() {
    if (!std::exchange(has_garbage_, false)) return;
    try {
      store_.gc({.wait = std::chrono::seconds(std::exchange(was_gc_put_off_, false) ? 2 : 0)});
    } catch (const ConflictError&) {
      has_garbage_ = was_gc_put_off_ = true;
    }
  }

  void run_pusher() {
    Clock::duration pause = shortest_retry;
    Lock lock = workers_.lock();
    while (workers_.sleep_until(
        lock, [&] { return is_push_due_; }, outage_ ? Clock::now() + pause : Clock::time_point())) {
      is_push_due_ = false;
      is_pushing_ = true;
      lock.unlock();
      std::optional<RemoteError> outage;
      const std::exception_ptr failure = attempt([&] { outage = push_all(); });
      lock.lock();
      pause = outage && outage_ ? std::min<Clock::duration>(2 * pause, longest_retry) : shortest_retry;
      is_behind_ = is_push_due_ || outage || failure;
      outage_ = std::move(outage);
      is_pushing_ = false;
      workers_.notify();
    }
  }

  void warn_of_outage(const Error& error) {
    if (std::exchange(has_warned_of_outage_, true)) return;
    report_warning(
        cat("cannot push ", quote(name_), " to ", quote(backup_->location()),
            " for now, and will keep trying; until then its checkpoints stay in the store: ", error.what()));
  }

  /// A mistake shows now, and not after the first checkpoint, hours later.
  void check_remote() {
    try {
      backup_->reach();
    } catch (const Error& error) {
      if (!backup_->may_pass(error)) throw;
      warn_of_outage(error);
    }
  }

  /// Returns the outage that stopped it, if one did.
  std::optional<RemoteError> push_all() {
    try {
      while (backup_->push_next()) {
        if (std::exchange(has_warned_of_outage_, false))
          report_notice(cat("pushing ", quote(name_), " to ", quote(backup_->location()), " again"));
        const Lock lock = workers_.lock();
        is_upkeep_due_ = true;
        workers_.notify();
      }
      return {};
    } catch (const Error& error) {
      if (!backup_->may_pass(error)) throw;
      warn_of_outage(error);
      const auto* answer = dynamic_cast<const RemoteError*>(&error);
      return answer != nullptr ? *answer : RemoteError(error.what());
    }
  }

  static constexpr std::chrono::seconds shortest_retry{1};
  static constexpr std::chrono::seconds longest_retry{60};

  const Store store_;
  const std::string name_;
  const std::optional<std::size_t> keep_;
  const bool direct_;
  const std::chrono::milliseconds patience_;
  const Owner owner_;
  std::optional<Backup> backup_;
  /// The saver's while a save is pending, and otherwise that of whoever has the turn.
  CaptureBuffer buffer_;
  /// The saver's, but `latest` has it during its turn, when the saver begins nothing.
  JobHistory history_;

  // The saver's alone.
  bool has_garbage_ = false;
  bool was_gc_put_off_ = false;
  // The pusher's alone, once it has started.
  bool has_warned_of_outage_ = false;

  // Guarded by the workers' lock.
  std::thread::id caller_;
  std::unique_ptr<Pending> pending_;
  bool is_upkeep_due_ = false;
  bool is_in_upkeep_ = false;
  bool is_push_due_ = false;
  bool is_pushing_ = false;
  /// The remote may lack a version.
  bool is_behind_ = false;
  /// What ended the last attempt to push.
  std::optional<RemoteError> outage_;
  bool is_closed_ = false;

  /// Last, so that its threads end first.
  Workers workers_;
};

Checkpointer::Checkpointer(const Store& store, const std::string& name, const CheckpointerOptions& options)
    : state_(std::make_unique<State>(store, name, options)) {}

Checkpointer::Checkpointer(Checkpointer&&) noexcept = default;

Checkpointer& Checkpointer::operator=(Checkpointer&& other) noexcept {
  const Checkpointer replaced(std::move(*this));
  state_ = std::move(other.state_);
  return *this;
}

Checkpointer::~Checkpointer() {
  if (!state_) return;
  if (!state_->is_in_this_process()) {
    // A forked child has neither the threads nor the buffer, and must not touch the parent's files.
    [[maybe_unused]] const State* abandoned = state_.release();
    return;
  }
  try {
    try {
      state_->close();
    } catch (const std::exception& error) {
      report_warning(error.what());
    }
  } catch (...) {
    // A monitor threw, to stop the wait.
  }
}

std::shared_future<Version> Checkpointer::save(const Value& tree, const Attachments& attachments,
                                               const std::vector<std::string>& tags) {
  return state_->save(tree, attachments, tags);
}

bool Checkpointer::wait() {
  return state_->wait();
}

std::optional<Version> Checkpointer::latest() {
  return state_->latest();
}

void Checkpointer::close() {
  if (state_->is_in_this_process()) state_->close();
}

}  // namespace mstore
