#include "remote/client.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "tensor/memory.hpp"

namespace mstore::remote {
namespace {

constexpr std::size_t most_remembered_histories = 16;
constexpr int most_root_reads = 3;

}  // namespace

void throw_rolled_back(const std::string& location, std::uint64_t seen, std::uint64_t found,
                       const std::string& way_out) {
  throw RemoteError(
      cat("the remote ", quote(location), " has gone back from commit ", seen, " to commit ", found,
          ": its root is a stale copy, or was rolled back. If it was restored on purpose, ", way_out),
      0, "RolledBack");
}

RootPtr Client::fetch_root(const Call& call, const RootPtr& known) {
  std::string bytes;
  const Got got =
      backend_->get(call, {.key = Root::key,
                           .receive = [&](std::span<const std::byte> part) { bytes += text_of(part); },
                           .fresh = true,
                           .unless_tag = known ? known->tag : "",
                           .most_bytes = Root::most_bytes});
  if (got.outcome == Got::Outcome::missing) return nullptr;
  if (got.outcome == Got::Outcome::unchanged && known) return known;
  const Buffer aligned = allocate(bytes.size(), true);
  std::ranges::copy(bytes_of(bytes), aligned.data);
  auto root = std::make_shared<Root>(
      Root::decode(Object::check(Kind::root, aligned, origin_of(*backend_, Root::key))));
  root->tag = got.tag;
  return root;
}

RootPtr Client::root(const Call& call) {
  const RootPtr known = memory_.lock()->root;
  for (int reads = 1;; ++reads) {
    RootPtr found;
    try {
      found = fetch_root(call, known);
    } catch (const CorruptError&) {
      // It may have been damaged on the way.
      if (reads > 1) throw;
      continue;
    }
    if (!found || !known || found->identity != known->identity || found->counter >= known->counter) {
      if (found) note(found);
      return found;
    }
    if (reads == most_root_reads)
      throw_rolled_back(location(), known->counter, found->counter, "make a new Remote for it");
  }
}

RootPtr Client::require_root(const Call& call) {
  RootPtr found = root(call);
  if (!found) throw_absent();
  return found;
}

void Client::throw_absent() const {
  throw NotFoundError(
      cat("there is no remote at ", quote(location()), "; check its location, or push to create it"));
}

void Client::note(RootPtr root) {
  const auto memory = memory_.lock();
  const RootPtr& known = memory->root;
  if (!known || known->identity != root->identity || known->counter <= root->counter)
    memory->root = std::move(root);
}

bool Client::move_on(const Call& call, RootPtr& current) {
  const RootPtr before = std::exchange(current, require_root(call));
  return current->identity != before->identity || current->collections != before->collections;
}

void Client::note(const Key& key, const Object& history) {
  const auto memory = memory_.lock();
  std::erase_if(memory->histories, [&](const auto& known) { return known.first == key; });
  if (memory->histories.size() == most_remembered_histories)
    memory->histories.erase(memory->histories.begin());
  memory->histories.emplace_back(key, history);
}

RemoteHistory Client::history(const Call& call, const Root& root, const std::string& name) {
  const auto entry = root.names.find(name);
  if (entry == root.names.end()) return RemoteHistory::empty(name, location());
  const Reference& reference = entry->second.history;
  std::optional<Object> object;
  for (const auto memory = memory_.lock(); const auto& [key, known] : memory->histories) {
    if (key == reference.key && known.sum() == reference.sum) object = known;
  }
  const auto advice = [&](const Error& error) {
    return cat("the history of ", quote(name), " cannot be read: ", error.what(),
               ". To give up its versions, remove the name with 'all' (--all)");
  };
  try {
    if (!object) object = Object::fetch(call, *backend_, Kind::history, reference);
    note(reference.key, *object);
    return RemoteHistory::decode(*object, name, location());
  } catch (const MissingObject& error) {
    throw MissingObject(advice(error));
  } catch (const CorruptError& error) {
    throw CorruptError(advice(error));
  }
}

RemoteHistory Client::require_history(const Call& call, const Root& root, const std::string& name) {
  RemoteHistory found = history(call, root, name);
  if (found.versions.size() > 0) return found;
  throw NotFoundError(
      cat("there is no model ", quote(name), " in ", quote(location()), suggestion(name, root.live_names())));
}

Located Client::locate(const Call& call, const Root& root, const ParsedRef& ref) {
  RemoteHistory found = require_history(call, root, ref.name);
  const Commit commit = found.versions.find(found.unsealed(ref));
  return {found.versions.version(commit), commit, found.models.at(commit.id)};
}

Located Client::locate(const Call& call, const std::string& ref) {
  const ParsedRef parsed = parse_ref(ref);
  return reading(call, [&](const RootPtr& root) { return locate(call, *root, parsed); });
}

Located Client::locate_again(const Call& call, const std::string& ref) {
  try {
    const RootPtr known = memory_.lock()->root;
    if (known) return locate(call, *known, parse_ref(ref));
  } catch (const NotFoundError&) {
    // It may be newer than that root.
  } catch (const MissingObject&) {
    // That root is older than a gc.
  }
  return locate(call, ref);
}

std::shared_ptr<const RemoteManifest> Client::manifest(const Call& call, const Digest& id,
                                                       const ModelRecord& record) {
  const Object object = Object::fetch(call, *backend_, Kind::manifest, record.manifest);
  auto found = std::make_shared<RemoteManifest>(RemoteManifest::decode(object));
  if (found->catalog.id != id || found->seal() != record.seal)
    throw_damaged_object(object.origin(), "it is not the model that its version's seal names");
  return found;
}

std::shared_ptr<const RemoteManifest> Client::manifest(const Call& call, Located& located) {
  for (;;) {
    try {
      return manifest(call, located.commit.id, located.record);
    } catch (const MissingObject&) {
      if (!relocate(call, located)) throw;
    }
  }
}

bool Client::relocate(const Call& call, Located& located) {
  const ModelRecord record = reading(call, [&](const RootPtr& root) {
    const RemoteHistory found = history(call, *root, located.version.name);
    const auto model = found.models.find(located.commit.id);
    if (model != found.models.end() && model->second.seal == located.record.seal) return model->second;
    throw VersionGone(cat(quote(located.version.ref()), " was removed from ", quote(location()),
                          " while it was being read"));
  });
  return std::exchange(located.record, record).manifest != record.manifest;
}

}  // namespace mstore::remote
