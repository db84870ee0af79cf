#include <mutex>
#include <utility>

#include "base/fork.hpp"
#include "base/text.hpp"
#include "model/description_builder.hpp"
#include "mstore/store.hpp"
#include "store/transaction.hpp"

namespace mstore {

struct Writer::State {
  struct Open {
    Open(const StoreDirectory& store, const std::string& name, const CommitOptions& options)
        : lock(store), transaction(lock, name, options), mark(store) {}

    ChangeLock lock;
    Transaction transaction;
    OpenWriterMark mark;
  };

  State(std::string model_name, const Attachments& attachments)
      : name(std::move(model_name)), builder(attachments) {}

  /// One call's hold on the writer. A progress or signal handler that made another would wait for itself.
  class Turn {
   public:
    explicit Turn(State& state) : state_(state), lock_(state.mutex) {
      if (std::exchange(state.busy, true))
        throw ArgumentError(cat("the writer of ", quote(state.name), " is in the middle of another call"));
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { state_.busy = false; }

   private:
    State& state_;
    std::lock_guard<std::recursive_mutex> lock_;
  };

  /// Checked first: in a forked child, the mutex may be held by a thread that is not there.
  Turn enter() {
    if (!owner.is_this_process())
      throw ConflictError(cat("the writer of ", quote(name), " belongs to the process that forked this one"));
    return Turn(*this);
  }

  void require_open() const {
    if (!open) throw ArgumentError(cat("the writer of ", quote(name), " is closed"));
  }

  const std::string name;
  const Owner owner;
  /// Guards what follows. `open` is null once the writer has committed, failed or been aborted.
  std::recursive_mutex mutex;
  bool busy = false;
  DescriptionBuilder builder;
  std::unique_ptr<Open> open;
};

Writer Store::writer(const std::string& name, const Attachments& attachments,
                     const CommitOptions& options) const {
  check_commit(name, options);
  auto state = std::make_unique<Writer::State>(name, attachments);
  state->open = std::make_unique<Writer::State::Open>(StoreDirectory(path_), name, options);
  return Writer(std::move(state));
}

Writer::Writer(std::unique_ptr<State> state) : state_(std::move(state)) {}

Writer::Writer(Writer&&) noexcept = default;

Writer& Writer::operator=(Writer&& other) noexcept {
  const Writer replaced(std::move(*this));
  state_ = std::move(other.state_);
  return *this;
}

Writer::~Writer() {
  // A forked child has none of the threads, and must not touch the parent's files, locks or database.
  if (state_ && !state_->owner.is_this_process()) [[maybe_unused]]
    const State* abandoned = state_.release();
}

void Writer::add(const std::string& name, const Value& value) {
  const State::Turn turn = state_->enter();
  state_->require_open();
  const std::size_t members = state_->builder.member_count();
  try {
    state_->open->transaction.ingest().write(state_->builder.add_member(name, value));
  } catch (...) {
    const bool refused = state_->builder.member_count() == members;
    if (!refused) state_->open.reset();
    throw;
  }
}

Version Writer::commit() {
  const State::Turn turn = state_->enter();
  state_->require_open();
  const std::unique_ptr<State::Open> open = std::move(state_->open);
  open->transaction.ingest().write(state_->builder.finish());
  return open->transaction.commit(state_->builder.description());
}

void Writer::abort() {
  if (!state_->owner.is_this_process()) return;
  const State::Turn turn = state_->enter();
  state_->open.reset();
}

}  // namespace mstore
