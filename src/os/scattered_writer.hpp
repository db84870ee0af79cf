#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "os/mapping.hpp"
#include "os/staged_file.hpp"

namespace mstore::os {

/// Fills a file with pieces whose places are known, in any order and from any threads. Like `BlockWriter` it
/// writes aligned 2 MiB blocks, which the page cache keeps as huge pages, and starts the writeback behind
/// each.
class ScatteredWriter {
 public:
  struct Piece {
    std::uint64_t offset;
    std::uint64_t length;
  };

  /// `pieces` are in order, and do not overlap. What lies between them stays zero. `file` must outlive the
  /// writer.
  ScatteredWriter(const StagedFile& file, std::span<const Piece> pieces);

  std::uint64_t size() const { return size_; }
  /// Once for each piece. All is written once the last call has returned.
  void write(std::uint64_t offset, std::span<const std::byte> bytes);
  /// For a file that will not be finished: writes what has been gathered. No `write` may be under way.
  void flush();

 private:
  static constexpr std::size_t block_size = 2 << 20;
  /// Bounds the memory when pieces come in no order at all.
  static constexpr std::size_t most_buffers = 16;

  /// A block is untouched; or *gathered* in a buffer, which whoever brings its last bytes writes; or
  /// *piecemeal*, with each part written as it comes.
  struct Block {
    std::size_t missing = 0;
    std::shared_ptr<Mapping> buffer;
    bool piecemeal = false;
  };

  void write_in_block(std::uint64_t offset, std::span<const std::byte> bytes);
  std::shared_ptr<Mapping> buffer_for(Block& block, std::size_t length);

  const StagedFile& file_;
  std::uint64_t size_ = 0;

  /// Guards what follows, but not the buffers' bytes, of which no two callers touch the same.
  std::mutex mutex_;
  std::vector<Block> blocks_;
  std::vector<std::shared_ptr<Mapping>> spare_buffers_;
  std::size_t buffers_ = 0;
};

}  // namespace mstore::os
