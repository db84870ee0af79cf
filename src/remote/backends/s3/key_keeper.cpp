#include "remote/backends/s3/key_keeper.hpp"

#include <algorithm>

#include "mstore/error.hpp"
#include "remote/backends/s3/credential_chain.hpp"

namespace mstore::remote::s3 {
namespace {

using WallClock = std::chrono::system_clock;

constexpr std::chrono::seconds renewal_margin = std::chrono::minutes(10);
constexpr std::chrono::seconds pause_after_failure{15};

WallClock::time_point renewal_time(const Credentials& key) {
  if (!key.expiry) return WallClock::time_point::max();
  // A source may give the same key until shortly before its end, so each look halves the wait.
  const WallClock::time_point now = WallClock::now();
  const WallClock::duration left = *key.expiry - now;
  return now + std::max<WallClock::duration>({left - renewal_margin, left / 2, std::chrono::seconds(1)});
}

}  // namespace

KeyKeeper::Key KeyKeeper::replace(const net::Call& call, const Key& refused) {
  const Key key = obtain(call, refused);
  const bool same = key->id == refused->id && key->secret == refused->secret && key->token == refused->token;
  return same ? nullptr : key;
}

KeyKeeper::Key KeyKeeper::obtain(const net::Call& call, const Key& refused) {
  Key usable;
  for (;; call.pause(std::chrono::milliseconds(5))) {
    const auto state = state_.lock();
    const WallClock::time_point now = WallClock::now();
    const bool offered = state->key && state->key != refused;
    if (offered && now < state->renew_at) return state->key;
    usable = offered && state->key->expiry > now ? state->key : nullptr;
    if (!state->seeker || !state->seeker->is_this_process()) {
      state->seeker.emplace();
      break;
    }
    if (usable) return usable;
  }
  try {
    Key key = seek(call, usable);
    state_.lock()->seeker.reset();
    return key;
  } catch (...) {
    state_.lock()->seeker.reset();
    throw;
  }
}

KeyKeeper::Key KeyKeeper::seek(const net::Call& call, const Key& fallback) {
  Key key;
  try {
    key = std::make_shared<Credentials>(find_credentials(fallback ? call.in_a_hurry() : call, client_,
                                                         last() ? settings_.reread() : settings_));
  } catch (const RemoteError&) {
    if (!fallback) throw;
  }
  const auto state = state_.lock();
  // A source that is down for a moment must not cost a key that still works.
  if (fallback && (!key || key->id.empty())) {
    state->renew_at =
        std::min<WallClock::time_point>(WallClock::now() + pause_after_failure, *fallback->expiry);
    return fallback;
  }
  state->key = key;
  state->renew_at = renewal_time(*key);
  return key;
}

}  // namespace mstore::remote::s3
