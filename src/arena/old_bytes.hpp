#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "arena/segment.hpp"

namespace mstore {

/// Shows a save the stored bytes that it compares its own with. Long stretches are mapped, which spares a
/// copy, and stay mapped while this lives. Thread-safe.
class OldBytes {
 public:
  /// With `direct`, nothing enters the page cache, though what is there already is used.
  explicit OldBytes(bool direct) : direct_(direct) {}

  /// In a mapping, or in `room`. Empty if they cannot be read.
  std::span<const std::byte> view(const std::shared_ptr<const Segment>& segment, std::uint64_t offset,
                                  std::size_t length, std::vector<std::byte>& room);

 private:
  struct Window {
    std::shared_ptr<const Segment> segment;
    std::uint64_t start;
    std::shared_ptr<os::Mapping> mapping;
  };

  /// Empty if there is no room for a mapping.
  std::span<const std::byte> mapped(const std::shared_ptr<const Segment>& segment, std::uint64_t offset,
                                    std::size_t length);

  const bool direct_;
  /// Guards `windows_`.
  std::mutex mutex_;
  std::vector<Window> windows_;
};

}  // namespace mstore
