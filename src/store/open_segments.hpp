#pragma once

#include <memory>
#include <unordered_map>

#include "arena/segment.hpp"
#include "base/fork.hpp"
#include "store/directory.hpp"

namespace mstore {

/// The segments that a job reads chunks from, of which a few are open at a time. Thread-safe.
class OpenSegments {
 public:
  explicit OpenSegments(StoreDirectory store) : store_(std::move(store)) {}

  /// One that cannot be opened, for any reason, is lost.
  std::shared_ptr<const Segment> get(const Digest& id);

 private:
  StoreDirectory store_;
  Guarded<std::unordered_map<Digest, std::shared_ptr<const Segment>>> open_;
};

}  // namespace mstore
