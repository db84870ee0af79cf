#pragma once

#include <sys/uio.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "os/mapping.hpp"
#include "os/staged_file.hpp"

namespace mstore::os {

/// Appends to a file in aligned 2 MiB writes, which the page cache keeps as huge pages. A second thread
/// does the writing and starts the writeback, so that the caller can hash meanwhile.
class BlockWriter {
 public:
  /// `file` must outlive the writer. `writeback` starts the disk early, for a file that will be synced.
  BlockWriter(const StagedFile& file, bool writeback);
  ~BlockWriter();

  std::uint64_t size() const { return size_; }

  /// Keeps the file out of the page cache. Several threads then wait for the disk, and what is lent is
  /// copied unless it starts on a page. Call it before the first block is full.
  void bypass_cache();
  /// A hint that up to this many more bytes follow.
  void expect(std::uint64_t bytes) { expected_end_ = size_ + bytes; }
  void append(std::span<const std::byte> bytes);
  /// As `append` without the copy: the bytes must stay as they are until `settle` or destruction.
  void lend(std::span<const std::byte> bytes);
  void pad_to(std::uint64_t alignment);
  /// Ends every loan.
  void settle();
  /// Reads back what was appended.
  void read(std::uint64_t offset, std::span<std::byte> out);
  /// Writes what is left. Nothing may be appended afterwards.
  void finish();

 private:
  static constexpr std::size_t block_size = 2 << 20;
  static constexpr std::size_t depth = 8;
  /// A direct write returns only when the disk has it, so it takes several to keep one busy.
  static constexpr std::size_t direct_threads = 4;

  struct Block {
    std::shared_ptr<Mapping> staging;
    std::vector<iovec> pieces;
    /// Guarded by `mutex_`: it is written, while an earlier one may not be.
    bool done = false;
  };

  Block& current() { return blocks_[submitted_ % depth]; }
  std::byte* staging();
  void put(const std::byte* bytes, std::size_t length, bool lent);
  void gather_current();
  void submit();
  void wait_until_written(std::uint64_t blocks);
  void write_block(std::uint64_t number);
  /// False if it is refused.
  bool write_direct(std::uint64_t offset, std::vector<iovec> pieces);
  void run();
  void stop();

  FileSystem& file_system_;
  const File& file_;
  const bool writeback_;
  bool uncached_ = false;
  std::optional<File> direct_;
  std::atomic<bool> direct_refused_ = false;
  std::uint64_t size_ = 0;
  std::uint64_t expected_end_ = 0;
  std::uint64_t allocated_ = 0;
  std::uint64_t last_lent_block_ = 0;
  std::array<Block, depth> blocks_;

  // Block n is the caller's until `submitted_` passes n, then the threads' until `written_` does. The sizes
  // above are the caller's alone, and `mutex_` guards changes to the five values below it.
  std::mutex mutex_;
  std::uint64_t submitted_ = 0;
  std::uint64_t taken_ = 0;
  std::uint64_t written_ = 0;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::condition_variable work_came_;
  std::condition_variable work_done_;
  std::vector<std::thread> threads_;
};

}  // namespace mstore::os
