#include "mstore/watch.hpp"

#include <algorithm>
#include <cerrno>

#include "api/remote_access.hpp"
#include "api/watch_source.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "transfer/remote_cache.hpp"

namespace mstore {
namespace {

using WatchClock = std::chrono::steady_clock;

constexpr std::chrono::hours longest_interval{24 * 365};
constexpr std::chrono::milliseconds longest_back_off = std::chrono::minutes(5);

bool is_same_version(const std::optional<Version>& a, const Version& b) {
  return a && a->number == b.number && a->id == b.id;
}

template <typename Kind>
bool is_a(const Error& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

}  // namespace

struct Watch::State {
  enum class Condition : std::uint8_t { well, absent, failing };

  const WatchSource source;
  const std::chrono::milliseconds interval;
  std::optional<Version> given;
  std::optional<WatchClock::time_point> last_look;
  Condition condition = Condition::well;
  /// A version that came damaged. Fetching it costs more than a look, so it is tried less and less often.
  std::optional<Version> damaged;
  std::chrono::milliseconds back_off{0};
  WatchClock::time_point next_fetch;

  std::optional<Version> poll(const net::Call& call) {
    std::optional<Version> seen;
    std::optional<Version> ready;
    last_look = WatchClock::now();
    try {
      seen = source.look(call);
      if (is_same_version(damaged, *seen) && WatchClock::now() < next_fetch) return {};
      ready = source.fetch && !is_same_version(given, *seen) ? source.fetch(call, *seen) : *seen;
    } catch (const Error& error) {
      const bool is_missing = is_a<MissingRemote>(error);
      if (is_a<NotFoundError>(error) && !is_missing) {
        // If it was removed between the look and the fetch, the next look says what holds now.
        if (!seen) note_absence(error);
        return {};
      }
      if (!is_missing && !may_pass(error)) throw;
      if (seen && is_a<CorruptError>(error)) put_off(*seen);
      if (!given && source.last_known) ready = source.last_known();
      is_missing && !given && !ready ? note_absence(error) : note_failure(error, ready);
      return give(ready);
    }
    note_recovery(Condition::well);
    return give(ready);
  }

  std::optional<Version> give(const std::optional<Version>& version) {
    if (!version || is_same_version(given, *version)) return {};
    return given = version;
  }

  /// A mirror that is halfway through a sync looks damaged, and a proxy's error page like no remote at all.
  bool may_pass(const Error& error) const {
    if (const auto* system = dynamic_cast<const SystemError*>(&error)) {
      const int code = system->code();
      if (code == ENOSPC || code == EDQUOT || code == ESTALE) return true;
    }
    if (source.location.empty()) return false;
    if (is_outage(error, source.local_root)) return true;
    const bool names_local_file =
        !source.local_root.empty() &&
        std::string_view(error.what()).find(source.local_root) != std::string_view::npos;
    return !names_local_file && (is_a<CorruptError>(error) || (given && is_a<FormatError>(error)));
  }

  void put_off(const Version& version) {
    back_off = is_same_version(damaged, version) ? std::min(2 * back_off, longest_back_off) : interval;
    next_fetch = last_look.value() + back_off;
    damaged = version;
  }

  std::string subject() const {
    return cat(quote(source.ref), " in ",
               quote(source.location.empty() ? source.local_root : source.location));
  }

  void note_absence(const Error& error) {
    if (note_recovery(Condition::absent) != Condition::absent)
      report_notice(cat("waiting for ", quote(source.ref), ": ", error.what()));
  }

  void note_failure(const Error& error, const std::optional<Version>& stand_in) {
    if (std::exchange(condition, Condition::failing) == Condition::failing) return;
    report_warning(cat("cannot follow ", subject(), " for now, and will keep trying",
                       stand_in ? cat(", with the last known version, ", quote(stand_in->ref())) : "", ": ",
                       error.what()));
  }

  /// Returns the condition that has ended.
  Condition note_recovery(Condition now) {
    if (condition == Condition::failing) report_notice(cat("following ", subject(), " again"));
    return std::exchange(condition, now);
  }
};

Watch WatchAccess::make(WatchSource source, const WatchOptions& options) {
  parse_ref(source.ref);
  if (options.interval.count() < 0 || options.interval > longest_interval)
    throw ArgumentError(cat("the interval is ", options.interval.count(), " ms; give one from 0 to a year"));
  return Watch(std::make_unique<Watch::State>(Watch::State{std::move(source), options.interval}));
}

Watch::Watch(std::unique_ptr<State> state) : state_(std::move(state)) {}
Watch::Watch(Watch&&) noexcept = default;
Watch& Watch::operator=(Watch&&) noexcept = default;
Watch::~Watch() = default;

Version Watch::next() {
  for (;;) {
    const net::Call call;
    if (state_->last_look) {
      call.pause(std::chrono::ceil<std::chrono::milliseconds>(*state_->last_look + state_->interval -
                                                              WatchClock::now()));
    }
    if (std::optional<Version> version = state_->poll(call)) return std::move(*version);
  }
}

std::optional<Version> Watch::poll() {
  return state_->poll(net::Call());
}

Watch Store::watch(const Ref& ref, const WatchOptions& options) const {
  const auto look = [store = *this, ref](const net::Call&) { return store.resolve(ref); };
  return WatchAccess::make({.ref = ref.text(), .local_root = path_, .look = look}, options);
}

namespace {

WatchSource source_for(const Remote& remote, const Ref& ref) {
  const auto look = [remote, ref](const net::Call& call) {
    remote::Client& client = RemoteAccess::client(remote);
    const net::Call hurried = call.in_a_hurry();
    bool is_there = false;
    try {
      return client.reading(hurried, [&](const remote::RootPtr& root) {
        is_there = true;
        return client.locate(hurried, *root, parse_ref(ref.text())).version;
      });
    } catch (const NotFoundError& error) {
      if (is_there) throw;
      throw MissingRemote(error);
    }
  };
  return {.ref = ref.text(), .location = remote.location(), .look = look};
}

}  // namespace

Watch Remote::watch(const Ref& ref, const WatchOptions& options) const {
  return WatchAccess::make(source_for(*this, ref), options);
}

Watch Store::follow(const Remote& remote, const Ref& ref, const PullOptions& options,
                    const WatchOptions& watching, std::function<void(const TransferReport&)> on_pull) const {
  if (options.name) check_name(*options.name);
  WatchSource source = source_for(remote, ref);
  source.local_root = path_;
  source.fetch = [store = *this, remote, ref, options, on_pull = std::move(on_pull)](const net::Call&,
                                                                                     const Version& seen) {
    // By the ref and not by the version, so that a tag moves here too.
    const TransferReport report = store.pull(remote, {ref}, options);
    if (on_pull) on_pull(report);
    for (const Version& version : report.versions) {
      if (!options.all || is_same_version(seen, version)) return version;
    }
    throw NotFoundError(cat(quote(seen.ref()), " has been removed"));
  };
  return WatchAccess::make(std::move(source), watching);
}

}  // namespace mstore
