#include "mstore/remote.hpp"

#include <algorithm>

#include "api/part.hpp"
#include "api/remote_access.hpp"
#include "api/sources.hpp"
#include "arena/mapped_source.hpp"
#include "base/arithmetic.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "mstore/files.hpp"
#include "os/url.hpp"
#include "remote/commit.hpp"
#include "remote/remote_source.hpp"
#include "remote/upkeep/upkeep.hpp"
#include "store/history_edits.hpp"
#include "transfer/pull.hpp"
#include "transfer/push.hpp"
#include "transfer/scratch_copy.hpp"
#include "tree/decoder.hpp"

namespace mstore {
namespace {

/// Commits what `change` does to a name's history, and returns what it returned for the attempt that landed.
template <typename Change>
auto change_remote_history(const Remote& remote, const std::string& name, const Change& change) {
  std::invoke_result_t<Change, remote::RemoteHistory&> result;
  remote::change_history(net::Call(), RemoteAccess::client(remote), name,
                         [&](remote::RemoteHistory& history) { result = change(history); });
  return result;
}

/// An address in a ref's place reads as a name and a tag, such as "s3" and "//bucket", which a store may
/// have.
template <typename Move>
TransferReport explaining_swapped_arguments(const std::vector<Ref>& refs, const Move& move) {
  try {
    return move();
  } catch (const NotFoundError&) {
    if (std::ranges::none_of(refs, [](const Ref& ref) { return os::is_url(ref.text()); })) throw;
    throw ArgumentError("an address stands where a ref belongs; give the remote first, and then the refs");
  }
}

remote::RemoteHistory read_remote_history(const Remote& remote, const std::string& name) {
  check_name(name);
  const net::Call call;
  remote::Client& client = RemoteAccess::client(remote);
  return client.reading(
      call, [&](const remote::RootPtr& root) { return client.require_history(call, *root, name); });
}

/// A hidden folder on the disk that the export is for.
std::string scratch_folder_for(const std::filesystem::path& destination) {
  const std::string path = os::absolute(destination);
  std::string parent = os::parent_of(path);
  while (!os::status(parent)) parent = os::parent_of(parent);
  return cat(parent, "/.mstore-export-", Digest::of(bytes_of(path)).hex());
}

}  // namespace

struct Remote::State {
  explicit State(std::shared_ptr<remote::Backend> backend) : client(std::move(backend)) {}

  remote::Client client;
};

Remote RemoteAccess::make(std::shared_ptr<remote::Backend> backend) {
  return Remote(std::make_shared<Remote::State>(std::move(backend)));
}

remote::Client& RemoteAccess::client(const Remote& remote) {
  return remote.state_->client;
}

std::shared_ptr<remote::Client> RemoteAccess::shared_client(const Remote& remote) {
  return {remote.state_, &remote.state_->client};
}

Remote::Remote(const std::string& location)
    : state_(std::make_shared<State>(remote::open_backend(location))) {}

const std::string& Remote::location() const {
  return state_->client.location();
}

Model Remote::open(const Ref& ref, const OpenOptions& options) const {
  const net::Call call;
  for (int attempts = 1;; ++attempts) {
    try {
      const remote::Located located = state_->client.locate(call, ref.text());
      const Model model = ModelAccess::make(
          remote::open_remote_source(call, RemoteAccess::shared_client(*this), located, options.mode),
          located.version);
      if (options.verify) model.prefetch();
      return model;
    } catch (const remote::VersionGone&) {
      // A name or a tag may lead to another by now.
      if (attempts == 8) throw;
    }
  }
}

Value Remote::load(const Ref& ref, const OpenOptions& options, const Globs& select,
                   const std::string& subtree) const {
  return open(ref, {options.mode}).tree(select, subtree);
}

std::vector<std::filesystem::path> Remote::export_model(const Ref& ref,
                                                        const std::filesystem::path& destination,
                                                        const std::string& format,
                                                        const std::string& subtree) const {
  check_export(destination, format);
  const net::Call call;
  const Version version = state_->client.resolve(call, ref.text());
  const std::string pinned =
      parse_ref(ref.text()).kind == ParsedRef::Kind::seal ? ref.text() : Ref(version).text();
  if (!subtree.empty()) {
    constexpr std::uint64_t most_in_memory = std::uint64_t{2} << 30;
    const Model lazy = open(pinned);
    std::uint64_t bytes = 0;
    for (const TensorInfo& tensor : lazy.infos(globs_within(lazy, subtree)))
      add_saturating(bytes, tensor.nbytes);
    if (bytes <= most_in_memory) return mstore::export_model(lazy, destination, format, subtree);
  }
  Snapshot copy = pull_scratch_copy(call, state_->client, pinned, scratch_folder_for(destination));
  return mstore::export_model(
      ModelAccess::make(std::make_shared<MappedSource>(std::move(copy.model), Mode::readonly), version),
      destination, format, subtree);
}

std::vector<std::string> Remote::names() const {
  const remote::RootPtr root = state_->client.root(net::Call());
  return root ? root->live_names() : std::vector<std::string>();
}

Version Remote::resolve(const Ref& ref) const {
  return state_->client.resolve(net::Call(), ref.text());
}

std::vector<Version> Remote::log(const std::string& name) const {
  remote::RemoteHistory history = read_remote_history(*this, name);
  return edit::log(history.versions);
}

Dict Remote::metadata(const Version& version) const {
  const net::Call call;
  remote::Located located = state_->client.locate_again(call, Ref(version).text());
  return decode_metadata(state_->client.manifest(call, located)->catalog.description);
}

std::string Remote::seal(const Ref& ref) const {
  return seal_text(state_->client.locate(net::Call(), ref.text()).record.seal);
}

Version Remote::tag(const Ref& ref, const std::string& tag, const Expect& expect) const {
  check_tag(tag);
  const ParsedRef parsed = parse_ref(ref.text());
  return change_remote_history(*this, parsed.name, [&](remote::RemoteHistory& history) {
    return edit::tag(history.versions, history.unsealed(parsed), tag, expect);
  });
}

void Remote::untag(const std::string& name, const std::string& tag) const {
  check_tag(tag);
  remote::change_history(net::Call(), state_->client, name,
                         [&](remote::RemoteHistory& history) { history.versions.erase_tag(tag); });
}

Version Remote::promote(const Ref& ref, const std::string& tag, const PromoteOptions& options) const {
  check_tag(tag);
  const ParsedRef parsed = parse_ref(ref.text());
  return change_remote_history(*this, parsed.name, [&](remote::RemoteHistory& history) {
    return edit::promote(history.versions, history.unsealed(parsed), tag, options);
  });
}

Version Remote::rollback(const std::string& name, const std::string& tag) const {
  check_tag(tag);
  return change_remote_history(
      *this, name, [&](remote::RemoteHistory& history) { return edit::rollback(history.versions, tag); });
}

std::vector<Version> Remote::remove(const Ref& ref, bool all) const {
  const ParsedRef parsed = edit::parse_removal(ref, all);
  try {
    return change_remote_history(*this, parsed.name, [&](remote::RemoteHistory& history) {
      return edit::remove(history.versions, history.unsealed(parsed), all);
    });
  } catch (const CorruptError&) {
    if (!all) throw;
  }
  remote::give_up_history(net::Call(), state_->client, parsed.name);
  report_warning(cat("the history of ", quote(parsed.name), " could not be read, and has been given up"));
  return {};
}

std::vector<Version> Remote::prune(const std::string& name, std::size_t keep,
                                   const PruneOptions& options) const {
  const auto prune = [&](remote::RemoteHistory& history) {
    return edit::prune(history.versions, keep, options);
  };
  if (!options.dry_run) return change_remote_history(*this, name, prune);
  remote::RemoteHistory history = read_remote_history(*this, name);
  return prune(history);
}

GcReport Remote::gc(const RemoteGcOptions& options) const {
  return remote::collect_garbage(net::Call(), state_->client, options);
}

VerifyReport Remote::verify(const std::optional<Ref>& ref) const {
  return remote::verify(net::Call(), state_->client, ref ? std::optional(ref->text()) : std::nullopt);
}

DiffReport Remote::diff(const Ref& a, const Ref& b, bool sizes) const {
  return mstore::diff(open(a), open(b), sizes);
}

RemoteUsageReport Remote::usage() const {
  return remote::measure_usage(net::Call(), state_->client);
}

TransferReport Store::push(const Remote& remote, const std::vector<Ref>& refs,
                           const PushOptions& options) const {
  const net::Call call;
  return explaining_swapped_arguments(refs, [&] {
    return push_versions(call, StoreDirectory(path_, call.context()), refs, RemoteAccess::client(remote),
                         options);
  });
}

TransferReport Store::pull(const Remote& remote, const std::vector<Ref>& refs,
                           const PullOptions& options) const {
  const net::Call call;
  return explaining_swapped_arguments(refs, [&] {
    return pull_versions(call, RemoteAccess::client(remote), refs, StoreDirectory(path_, call.context()),
                         options);
  });
}

}  // namespace mstore
