#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device/cargo.hpp"

namespace mstore::device {

/// One job's copies, all to a device or all from it, through a ring of buffers that the device can reach. A
/// binding implements it with its framework's streams and events. Calls come from one thread.
///
/// After a failure, copies may be under way. The bus itself sees that they harm nothing.
class Bus {
 public:
  struct Start {
    std::size_t buffer;
    const Cargo* cargo;
  };

  virtual ~Bus() = default;

  /// Called once, before any exchange. The memory lasts as long as the bus.
  virtual std::vector<std::byte*> buffers(std::size_t count, std::uint64_t size) = 0;
  /// Starts some copies, which may finish in any order, and then waits for those of one buffer. The two are
  /// one call since each call takes a script's lock.
  virtual void exchange(std::span<const Start> starts, std::optional<std::size_t> awaited) = 0;
};

/// A bus from a device, which can also pass the ring by.
class InboundBus : public Bus {
 public:
  /// Lets every device of this kind reach the memory, until the result is dropped. Null if there is no need.
  virtual std::shared_ptr<void> pin(std::span<std::byte> memory) = 0;
  /// Copies the pieces to their positions in `memory`. Even if it throws, none is under way afterwards.
  virtual void copy_into(std::span<std::byte> memory, std::span<const Piece> pieces) = 0;
};

}  // namespace mstore::device
