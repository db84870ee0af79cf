#include "sharded/link.hpp"

#include <array>
#include <vector>

#include "base/text.hpp"
#include "mstore/error.hpp"

// A message ends in its `Status`.
namespace mstore::sharded {

void Party::keep_failure(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    // That of a thread that is being ended must pass.
    if (!std::current_exception()) throw;
    if (!failure_) failure_ = std::current_exception();
  }
}

void Party::attempt(const std::function<void()>& work) {
  if (is_sound()) keep_failure(work);
}

void Party::exchange(std::span<const Link::Message> sends, std::span<const Link::Message> receives) {
  if (!sends.empty() || !receives.empty()) keep_failure([&] { link_.exchange(sends, receives); });
}

void Party::send(std::uint32_t peer, std::string message) {
  std::uint64_t size = message.size();
  link_.exchange(std::array{Link::Message{peer, std::as_writable_bytes(std::span(&size, 1))}}, {});
  link_.exchange(std::array{Link::Message{peer, std::as_writable_bytes(std::span(message))}}, {});
}

std::string Party::receive(std::uint32_t peer) {
  std::uint64_t size = 0;
  link_.exchange({}, std::array{Link::Message{peer, std::as_writable_bytes(std::span(&size, 1))}});
  std::string message(size, '\0');
  link_.exchange({}, std::array{Link::Message{peer, std::as_writable_bytes(std::span(message))}});
  return message;
}

std::string Party::failure_message() const {
  if (!failure_) return {static_cast<char>(Status::skipped)};
  const std::string who = is_relayed_ ? "" : cat("rank ", link_.rank, " failed: ");
  try {
    std::rethrow_exception(failure_);
  } catch (const ConflictError& error) {
    return cat(who, error.what()) + static_cast<char>(Status::in_conflict);
  } catch (const ArgumentError& error) {
    return cat(who, error.what()) + static_cast<char>(Status::mistaken);
  } catch (const std::exception& error) {
    return cat(who, error.what()) + static_cast<char>(Status::failed);
  } catch (...) {
    return cat(who, "see its own error") + static_cast<char>(Status::failed);
  }
}

void Party::throw_from(std::string_view message) {
  const std::string text(message.substr(0, message.size() - 1));
  if (static_cast<Status>(message.back()) == Status::in_conflict) throw ConflictError(text);
  if (static_cast<Status>(message.back()) == Status::mistaken) throw ArgumentError(text);
  throw Error(text);
}

std::vector<std::uint32_t> Party::children() const {
  std::vector<std::uint32_t> ranks;
  for (std::uint32_t step = 1; (link_.rank & step) == 0 && step < link_.ranks - link_.rank; step *= 2)
    ranks.push_back(link_.rank + step);
  return ranks;
}

void Party::pass_on(std::uint32_t peer, const std::string& message) {
  keep_failure([&] {
    send(peer, is_sound() ? message + static_cast<char>(Status::sound)
                          : std::string{static_cast<char>(Status::skipped)});
  });
}

std::string Party::take_from(std::uint32_t peer) {
  std::string message;
  keep_failure([&] {
    message = receive(peer);
    if (static_cast<Status>(message.back()) != Status::sound) note_peer_failure();
    message.pop_back();
  });
  return message;
}

void Party::reduce(const std::function<void(std::uint32_t, std::string_view)>& take,
                   const std::function<std::string()>& make) {
  for (const std::uint32_t child : children()) {
    const std::string message = take_from(child);
    attempt([&] { take(child, message); });
  }
  if (is_coordinator()) return;
  std::string own;
  attempt([&] { own = make(); });
  pass_on(parent(), own);
}

std::string Party::broadcast(std::string message) {
  if (!is_coordinator()) message = take_from(parent());
  // The farthest has the most ranks below it.
  for (std::vector<std::uint32_t> ranks = children(); !ranks.empty(); ranks.pop_back())
    pass_on(ranks.back(), message);
  return message;
}

void Party::gather(const std::function<std::string()>& make,
                   const std::function<void(std::string_view)>& take) {
  std::string own;
  attempt([&] { own = make(); });
  if (!is_coordinator()) {
    own = is_sound() ? std::move(own) + static_cast<char>(Status::sound) : failure_message();
    return keep_failure([&] { send(0, std::move(own)); });
  }
  attempt([&] { take(own); });
  for (std::uint32_t rank = 1; rank < link_.ranks; ++rank) {
    keep_failure([&] {
      std::string message = receive(rank);
      const auto status = static_cast<Status>(message.back());
      if (status == Status::skipped) return note_peer_failure();
      is_relayed_ |= status != Status::sound && !failure_;
      if (status != Status::sound) throw_from(message);
      message.pop_back();
      if (is_sound()) take(message);
    });
  }
}

std::string Party::announce(std::string message) {
  if (!is_coordinator()) {
    keep_failure([&] { message = receive(0); });
    if (failure_) std::rethrow_exception(failure_);
    if (static_cast<Status>(message.back()) != Status::sound) throw_from(message);
    message.pop_back();
    return message;
  }
  if (peer_failed_) keep_failure([] { throw Error("a rank failed, and did not say why"); });
  const bool goes_on = is_sound();
  for (std::uint32_t rank = 1; rank < link_.ranks; ++rank) {
    keep_failure(
        [&] { send(rank, goes_on ? message + static_cast<char>(Status::sound) : failure_message()); });
  }
  if (!goes_on) std::rethrow_exception(failure_);
  return message;
}

}  // namespace mstore::sharded
