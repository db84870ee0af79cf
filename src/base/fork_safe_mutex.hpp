#pragma once

#include <mutex>

namespace mstore {

/// A mutex that `fork` waits for, so that a child never inherits it locked. Whoever holds one must not take
/// another, make one or destroy one.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
};

}  // namespace mstore
