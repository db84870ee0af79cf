#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "model/source.hpp"

namespace mstore {

/// Reads a remote's bytes in large batches, of which it keeps the last two. So whoever reads them roughly in
/// order fetches each chunk once, in few requests and bounded memory.
class ChunkWindows {
 public:
  ChunkWindows(std::shared_ptr<const Source> source, std::uint64_t window_size)
      : source_(std::move(source)), window_size_(window_size) {}

  /// Before any read. Storages will be read in the order in which they are first named. One that is not
  /// `in_order` is read back and forth, and so lies in one window, however large.
  void want(const Source::Range& range, bool in_order);
  /// Thread-safe.
  void read(std::uint32_t storage, std::uint64_t offset, std::span<std::byte> out);

 private:
  /// A storage, and an index in it.
  using Chunk = std::pair<std::uint32_t, std::uint64_t>;
  struct Wanted {
    std::uint32_t storage;
    std::vector<Source::Range> ranges;
    bool in_order = true;
  };
  struct Fetched {
    std::size_t window;
    std::map<Chunk, std::vector<std::byte>> chunks;
  };

  void plan();
  std::shared_ptr<const Fetched> holding(const Chunk& chunk);
  std::shared_ptr<const Fetched> fetch(std::size_t window) const;

  const std::shared_ptr<const Source> source_;
  const std::uint64_t window_size_;
  std::vector<Wanted> wanted_;
  std::map<std::uint32_t, std::size_t> turn_of_storage_;

  /// Guards what follows, and is held during a fetch.
  std::mutex mutex_;
  std::vector<std::vector<Source::Range>> windows_;
  std::map<Chunk, std::size_t> window_of_;
  std::deque<std::shared_ptr<const Fetched>> kept_;
  /// Or each waiting thread would sit through the same outage.
  std::exception_ptr failure_;
};

}  // namespace mstore
