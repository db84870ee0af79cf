#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "tensor/layout.hpp"

namespace mstore {

/// Bytes whose addresses only stand for them, as those of a file that is not mapped. Tensors over them tie
/// and overlap as any do, but touching such an address faults. They never leave the library.
class Backing {
 public:
  virtual ~Backing() = default;
  /// Thread-safe.
  virtual void fetch(const std::byte* address, std::span<std::byte> out) const = 0;
};

/// An owner that marks a `Buffer` as lying in `backing`.
std::shared_ptr<const void> owner_for(std::shared_ptr<const Backing> backing);
/// Null for the owner of ordinary memory.
const Backing* backing_of(const std::shared_ptr<const void>& owner);

/// `gather`, in bounded memory and few fetches.
void gather(const Backing& backing, const std::byte* data, std::size_t element_size, DimsView shape,
            DimsView byte_strides, std::uint64_t first, std::span<std::byte> out);

}  // namespace mstore
