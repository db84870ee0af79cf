#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "model/description.hpp"
#include "model/storage_data.hpp"
#include "mstore/store.hpp"
#include "sharded/plan.hpp"
#include "sharded/wire.hpp"

namespace mstore::remote {
class Client;
}

namespace mstore::sharded {

/// Where one save goes, as one rank sees it. Destroyed before `commit`, it leaves only what gc frees.
class Target {
 public:
  virtual ~Target() = default;

  // The coordinator's calls, before the ranks store.

  virtual Allowance allowance(std::uint64_t bytes) const = 0;
  /// Returns what the ranks need to `join`. Fails if the expectation fails already.
  virtual std::string open(const std::string& name, const CommitOptions& options, std::size_t chunks) = 0;

  // The calls of each rank that has chunks to store.

  virtual void join(std::string_view briefing, std::uint64_t bytes) = 0;
  /// Each is one chunk. It has done with their memory when it returns.
  virtual void store(std::span<const StorageData> chunks, std::span<const DType> dtypes) = 0;
  /// Makes them durable, and says where they are.
  virtual void report(WireWriter& out) = 0;

  // The coordinator's calls, afterwards.

  /// `numbers` are the catalog's, for the chunks that the rank stored.
  virtual void take_report(std::span<const std::uint32_t> numbers, WireReader& in) = 0;
  /// Empty if a gc has taken some chunks, so that the ranks must go through theirs again.
  virtual std::optional<Version> commit(const Description& description) = 0;
};

/// A store that every rank sees. The coordinator holds its lock for all of them.
std::unique_ptr<Target> store_target(const std::string& path);
/// `client` must outlive it.
std::unique_ptr<Target> remote_target(remote::Client& client);

}  // namespace mstore::sharded
