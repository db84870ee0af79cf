#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "coding/kernels.hpp"
#include "coding/scratch.hpp"

// What the codings are made of: numbers, streams of bytes, and arrays, which are streams of byte planes.
namespace mstore::coding {

/// How to turn an array's items into planes, or back.
using Split = decltype(Kernels::split);
using Join = decltype(Kernels::join);

/// Once something has not fitted, it does no more work. What it writes does not depend on the room it has.
class StreamWriter {
 public:
  StreamWriter(std::span<std::byte> out, Scratch& scratch) : out_(out), scratch_(scratch) {}

  bool fits() const { return fits_; }
  std::size_t size() const { return size_; }

  void byte(std::uint8_t value);
  void bytes(std::span<const std::byte> bytes);
  void number(std::size_t value);
  /// Searches for runs too, where a sample shows them.
  void stream(std::span<const std::byte> bytes, Search search);
  /// `raw_planes` has a bit for each plane that is to be kept as it is.
  void array(const std::byte* items, std::size_t count, unsigned width, Split split, Search search,
             unsigned raw_planes = 0);

 private:
  void raw_stream(std::span<const std::byte> bytes);
  bool try_frame(std::span<const std::byte> bytes, Search search);

  std::span<std::byte> out_;
  Scratch& scratch_;
  std::size_t size_ = 0;
  bool fits_ = true;
};

/// Gives nothing, null or false where the bytes are malformed.
class StreamReader {
 public:
  StreamReader(std::span<const std::byte> coded, Scratch& scratch) : rest_(coded), scratch_(scratch) {}

  bool at_end() const { return rest_.empty(); }

  std::optional<std::uint8_t> byte();
  const std::byte* bytes(std::size_t size);
  std::optional<std::size_t> number(std::size_t most);
  /// Points into the coded bytes, or at `room`, which is as long as the stream.
  const std::byte* stream(std::span<std::byte> room);
  bool array(std::byte* items, std::size_t count, unsigned width, Join join);

 private:
  bool frame(std::span<std::byte> out);

  std::span<const std::byte> rest_;
  Scratch& scratch_;
};

}  // namespace mstore::coding
