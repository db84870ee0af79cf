#include "remote/commit.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "remote/probe.hpp"

namespace mstore::remote {
namespace {

constexpr int most_commit_attempts = 200;
constexpr int most_idle_refusals = 6;
constexpr std::size_t most_probed_endpoints = 16;

std::uint64_t endpoint_hash(const Backend& backend) {
  return Digest::of(bytes_of(backend.endpoint())).low;
}

bool is_probed(const Root& root, const Backend& backend) {
  return std::ranges::count(root.probed, endpoint_hash(backend)) > 0;
}

bool holds_histories(const Call& call, Backend& backend) {
  bool found = false;
  try {
    backend.list(call, folder_of(Kind::history), [&](const Listed& object) {
      found |= Key::parse(object.key.substr(object.key.find('/') + 1)).has_value();
    });
  } catch (const RemoteError& error) {
    // A pusher need not be allowed to list.
    if (error.status() != 403) throw;
  }
  return found;
}

[[noreturn]] void throw_missing_root(const Backend& backend) {
  throw CorruptError(cat(quote(origin_of(backend, Root::key)),
                         " is missing, though the remote holds models; ",
                         "restore it from a copy, or empty the remote to give them up"));
}

void pause_before_attempt(const Call& call, int attempts, std::chrono::steady_clock::duration last_took) {
  const auto took = std::chrono::duration_cast<std::chrono::milliseconds>(last_took).count();
  const auto longest = static_cast<std::uint64_t>(std::min<std::int64_t>((took + 2) * attempts / 2, 1000));
  call.pause(std::chrono::milliseconds(Digest::random().low % (longest + 1)));
}

/// One try at replacing a root, which knows its own success even if the answer is lost.
class Swap {
 public:
  Swap(const Call& call, Client& client, const Root& current, Root next)
      : call_(call), client_(client), current_(current), next_(std::make_shared<Root>(std::move(next))) {
    next_->counter = current.counter + 1;
    next_->tag.clear();
    next_->tokens.push_back(Digest::random().low);
    if (next_->tokens.size() > Root::most_tokens) next_->tokens.erase(next_->tokens.begin());
    if (!is_probed(*next_, client.backend())) next_->probed.push_back(endpoint_hash(client.backend()));
    if (next_->probed.size() > most_probed_endpoints) next_->probed.erase(next_->probed.begin());
  }

  /// Whether it landed. `latest` is then the new root, and otherwise the one that came first.
  bool run(RootPtr& latest) {
    const Object object = next_->encode();
    for (int refusals = 1;; ++refusals) {
      std::optional<RemoteError> failure;
      try {
        if (const auto tag = client_.backend().put_if(call_, Root::key, object.bytes(), current_.tag)) {
          next_->tag = *tag;
          client_.note(latest = next_);
          return true;
        }
      } catch (const RemoteError& error) {
        // A refusal such as 403 leaves no doubt.
        if (error.status() / 100 == 4 && error.status() != 408 && !may_have_landed()) throw;
        failure = error;
      }
      const RootPtr found = read_back(failure.has_value());
      if (found->counter != current_.counter || found->identity != current_.identity) {
        const bool landed = has_landed_in(*found);
        latest = landed ? next_ : found;
        // A write on top of it needs its tag, which only a root that has been read has.
        if (landed && found->counter == next_->counter) latest = found;
        return landed;
      }
      // The request may still be on its way.
      if (failure) throw_in_doubt(*failure);
      if (refusals == most_idle_refusals) {
        throw RemoteError(
            cat("the server of ", quote(client_.backend().endpoint()), " keeps refusing to replace ",
                "a root that has not changed; if a cache stands before it, have that pass 'root' by"),
            412, "PreconditionFailed");
      }
      // The same bytes again, so that at most one copy lands, however late.
      call_.pause(std::chrono::milliseconds(20 << refusals));
    }
  }

 private:
  [[noreturn]] static void throw_in_doubt(const RemoteError& error) {
    throw RemoteError(cat(error.what(), ". The change may have been made all the same"), error.status(),
                      error.code());
  }

  /// The back end may have sent it more than once.
  bool may_have_landed() const { return has_landed_in(*read_back(true)); }

  RootPtr read_back(bool after_a_failure) const {
    try {
      return client_.require_root(after_a_failure ? call_.in_a_hurry() : call_);
    } catch (const RemoteError& error) {
      throw_in_doubt(error);
    }
  }

  bool has_landed_in(const Root& found) const {
    if (found.identity != current_.identity) return false;
    if (std::ranges::count(found.tokens, next_->tokens.back()) > 0) return true;
    if (found.counter - current_.counter <= found.tokens.size()) return false;
    throw RemoteError(cat("so many commits to ", quote(client_.location()), " came between this one and its ",
                          "answer that it may or may not have been made; look, and repeat it if need be"));
  }

  const Call& call_;
  Client& client_;
  const Root& current_;
  const std::shared_ptr<Root> next_;
};

}  // namespace

void require_known_format(const Client& client, const Root& root) {
  if (root.writer_version <= format_version) return;
  throw UnsupportedError(cat(quote(client.location()), " has been written by a later mstore, in version ",
                             root.writer_version, " of the remote format, and this one writes version ",
                             format_version, "; it can still be read, but to change it, upgrade mstore"));
}

void require_conditional_writes(const Call& call, Client& client, const Root& root) {
  require_known_format(client, root);
  if (is_probed(root, client.backend()) || client.is_probed()) return;
  remove_probes(call, client.backend(), probe_conditional_writes(call, client.backend(), root.floor));
  client.set_probed();
}

RootPtr require_root_for_upkeep(const Call& call, Client& client) {
  if (RootPtr root = client.root(call)) return root;
  bool orphaned = false;
  try {
    orphaned = holds_histories(call, client.backend());
  } catch (const UnsupportedError&) {
    // Plain HTTP has no listing.
  }
  if (orphaned && !client.root(call)) throw_missing_root(client.backend());
  return client.require_root(call);
}

RootPtr create_remote(const Call& call, Client& client) {
  Backend& backend = client.backend();
  Root first{.identity = Digest::random(), .probed = {endpoint_hash(backend)}};
  bool orphaned = false;
  std::vector<std::string> probes;
  call.together(2, 2, [&](const Call& branch, std::size_t i) {
    if (i == 0) orphaned = holds_histories(branch, backend);
    if (i == 1) probes = probe_conditional_writes(branch, backend, 0);
  });
  client.set_probed();
  std::optional<std::string> tag;
  call.together(orphaned ? 1 : 2, 2, [&](const Call& branch, std::size_t i) {
    if (i == 0) remove_probes(branch, backend, probes);
    if (i == 1) tag = backend.put_if(branch, Root::key, first.encode().bytes(), "");
  });
  if (tag) {
    first.tag = *tag;
    RootPtr created = std::make_shared<Root>(std::move(first));
    client.note(created);
    return created;
  }
  for (int reads = 0; reads < (orphaned ? 1 : most_idle_refusals); ++reads) {
    if (RootPtr rival = client.root(call)) return rival;
    call.pause(std::chrono::milliseconds(20 << reads));
  }
  if (!orphaned)
    throw RemoteError(cat("the root of ", quote(client.location()), " could not be created; try again"));
  // Under a new root, gc would take all of them for litter.
  throw_missing_root(backend);
}

RootPtr commit(const Call& call, Client& client, RootPtr current, const Attempt& attempt) {
  client.backend().require_writable();
  for (int attempts = 1; attempts <= most_commit_attempts; ++attempts) {
    const auto start = std::chrono::steady_clock::now();
    if (current->tag.empty()) current = client.require_root(call);
    require_known_format(client, *current);
    std::optional<Root> next;
    try {
      next = attempt(*current);
    } catch (const MissingObject&) {
      if (!client.move_on(call, current)) throw;
      continue;
    }
    if (!next) {
      client.backend().settle(call);
      return current;
    }
    require_conditional_writes(call, client, *current);
    const RootPtr before = current;
    if (Swap(call, client, *before, std::move(*next)).run(current)) return current;
    if (attempts < 2) continue;
    pause_before_attempt(call, attempts, std::chrono::steady_clock::now() - start);
    current = client.require_root(call);
  }
  throw ConflictError(cat("other writers of ", quote(client.location()), " came first ", most_commit_attempts,
                          " times; nothing was changed, so try again when it is less busy"));
}

void enter_history(const Call& call, Client& client, Root& next, RemoteHistory& history) {
  const Object object = history.encode();
  const Reference reference = object.upload(call, client.backend(), Kind::history, next.floor);
  client.note(reference.key, object);
  next.names[history.versions.name()] = {reference, history.versions.size(), history.versions.counter()};
}

void give_up_history(const Call& call, Client& client, const std::string& name) {
  commit(call, client, client.require_root(call), [&](const Root& root) {
    RemoteHistory empty = RemoteHistory::empty(name, client.location());
    if (root.names.contains(name)) empty.versions.reserve_numbers(root.names.at(name).counter);
    Root next = root;
    enter_history(call, client, next, empty);
    return next;
  });
}

void change_history(const Call& call, Client& client, const std::string& name,
                    const std::function<void(RemoteHistory&)>& change) {
  check_name(name);
  client.backend().require_writable();
  commit(call, client, client.require_root(call), [&](const Root& root) -> std::optional<Root> {
    RemoteHistory history = client.require_history(call, root, name);
    const auto before = std::pair(history.versions.size(), history.versions.tags());
    change(history);
    if (before == std::pair(history.versions.size(), history.versions.tags())) return {};
    Root next = root;
    enter_history(call, client, next, history);
    return next;
  });
}

}  // namespace mstore::remote
