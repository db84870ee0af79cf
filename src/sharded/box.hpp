#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "tensor/layout.hpp"

namespace mstore::sharded {

/// A block of a whole tensor, with the last dimension counted in bytes. It borrows its numbers.
///
/// Both are in C order, so the block's bytes come in the same order in the whole. What it has of any range of
/// the whole is therefore one range of its own.
class Box {
 public:
  /// The whole's lengths, the block's offsets and the block's lengths, end to end.
  explicit Box(DimsView numbers)
      : whole_(numbers.first(numbers.size() / 3)),
        offsets_(numbers.subspan(whole_.size(), whole_.size())),
        lengths_(numbers.last(whole_.size())) {}

  /// Those numbers, from counts of elements. Throws unless the block lies in the whole and fills whole bytes.
  static Dims numbers_for(const std::string& name, DType dtype, DimsView whole, DimsView offsets,
                          DimsView lengths);

  DimsView whole() const { return whole_; }
  DimsView offsets() const { return offsets_; }
  DimsView lengths() const { return lengths_; }
  std::uint64_t size() const { return element_count(lengths_); }

  /// Where this byte of the block lies in the whole.
  std::uint64_t position(std::uint64_t own) const;
  /// How many of the block's bytes lie before this position in the whole.
  std::uint64_t before(std::uint64_t position) const;
  /// The block is made of stretches of the whole that are this long.
  std::uint64_t run_length() const;

  /// Calls `visit(own, position, length)` for each stretch of the block's bytes from `begin` up to `end`.
  template <typename Visit>
  void for_each_run(std::uint64_t begin, std::uint64_t end, const Visit& visit) const {
    const std::uint64_t run = run_length();
    while (begin < end) {
      const std::uint64_t length = std::min(end - begin, run - begin % run);
      visit(begin, position(begin), length);
      begin += length;
    }
  }

 private:
  DimsView whole_;
  DimsView offsets_;
  DimsView lengths_;
};

}  // namespace mstore::sharded
