#include "mstore/cache.hpp"

#include <algorithm>
#include <memory>

#include "api/checkout.hpp"
#include "api/part.hpp"
#include "api/remote_access.hpp"
#include "api/sources.hpp"
#include "api/watch_source.hpp"
#include "base/text.hpp"
#include "base/variables.hpp"
#include "transfer/remote_cache.hpp"

namespace mstore {
namespace {

constexpr DefaultFolder default_caches{"cache", "MSTORE_CACHE", "XDG_CACHE_HOME", ".cache"};

/// Segments stay a small part of the cap, since gc holds one twice while it rewrites it.
net::Call call_of(const Cache& cache) {
  constexpr std::uint64_t smallest_segment = 4 << 20;
  Environment environment = EnvironmentScope::innermost();
  const std::uint64_t share = cache.options().max_bytes.value_or(UINT64_MAX) / 16;
  environment.segment_size = std::min(environment.segment_size, std::max(share, smallest_segment));
  const EnvironmentScope scope(environment);
  return net::Call();
}

RemoteCache begin_call(const Cache& cache, const Ref& ref) {
  return {call_of(cache), RemoteAccess::client(cache.remote()), cache.path(), cache.options(), ref};
}

}  // namespace

Cache::Cache(Remote remote, const std::filesystem::path& path, const CacheOptions& options)
    : remote_(std::move(remote)),
      path_(os::absolute(path.empty() ? cat(default_caches.path(), "/", cache_folder_name(remote_.location()))
                                      : path.string())),
      options_(options) {}

Version Cache::resolve(const Ref& ref) const {
  return begin_call(*this, ref).resolve();
}

Model Cache::open(const Ref& ref, const OpenOptions& options) const {
  return begin_call(*this, ref).open(options);
}

Value Cache::load(const Ref& ref, const OpenOptions& options, const Globs& select,
                  const std::string& subtree) const {
  const Model model = open(ref, {options.mode});
  if (options.verify && !model.verify(globs_within(model, subtree, select)).ok())
    return open(ref, options).tree(select, subtree);
  return model.tree(select, subtree);
}

std::filesystem::path Cache::checkout(const Ref& ref, const CheckoutOptions& options) const {
  check_options(options);
  const auto attempt = [&](bool verify) {
    RemoteCache call = begin_call(*this, ref);
    const Model model = call.open({.verify = verify});
    return check_out(model, StoreDirectory(path_), options,
                     [&](std::uint64_t bytes) { call.make_room_beside(model, bytes); });
  };
  try {
    return attempt(false);
  } catch (const CorruptError&) {
    // The export has found damage, which this heals.
    return attempt(true);
  }
}

Dict Cache::metadata(const Version& version) const {
  try {
    return Store(path_).metadata(version);
  } catch (const Error&) {
    if (options_.offline) throw;
  }
  return remote_.metadata(version);
}

Watch Cache::watch(const Ref& ref, const WatchOptions& options) const {
  // The fetch goes on with the call of the look, which knows which remote has answered.
  const auto latest = std::make_shared<std::optional<RemoteCache>>();
  WatchSource source{ref.text(), remote_.location(), path_};
  source.look = [cache = *this, ref, latest](const net::Call&) {
    return latest->emplace(begin_call(cache, ref)).look();
  };
  source.fetch = [latest](const net::Call&, const Version& seen) {
    return latest->value().obtain(seen, {}).version().value();
  };
  source.last_known = [cache = *this, ref] { return begin_call(cache, ref).known(); };
  return WatchAccess::make(std::move(source), options);
}

}  // namespace mstore
