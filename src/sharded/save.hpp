#pragma once

#include <string>
#include <vector>

#include "sharded/link.hpp"
#include "sharded/offer.hpp"
#include "sharded/target.hpp"

// One version of whole tensors, from the shards that many ranks hold.
namespace mstore::sharded {

struct Request {
  /// The same on every rank.
  std::string name;
  std::vector<Holding> holdings;
  /// Only the coordinator's count.
  Attachments attachments;
  CommitOptions options;
};

/// Every rank calls this, or `withdraw`, and all get the version or an error. The id is that of a plain save
/// of the whole tree. It warns of values that the ranks hold as replicas, and that differ.
///
/// The coordinator writes the manifest, and no more bytes than any other rank.
Version save(Link& link, Target& target, const Request& request);

/// For a rank that cannot make its request: has the others fail with this cause, instead of waiting.
void withdraw(Link& link, const std::string& cause);

}  // namespace mstore::sharded
