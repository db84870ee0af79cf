#pragma once

#include <zstd.h>

#include <cstddef>
#include <memory>

namespace mstore::coding {

/// Memory that only grows, and is never cleared.
class Buffer {
 public:
  /// What it held is lost if it has to grow.
  std::byte* at_least(std::size_t size);
  std::size_t size() const { return size_; }

 private:
  std::unique_ptr<std::byte[]> bytes_;
  std::size_t size_ = 0;
};

/// What zstd looks for, besides frequent bytes.
enum class Search {
  /// In weights, a repeat is by chance, and costs more time and bytes than it saves.
  nothing,
  /// Huffman coding alone spends at least a bit on each byte.
  runs,
  repeats,
};

/// What one call works in. Most calls touch under 3 MiB of it.
class Scratch {
 public:
  struct GiveBack {
    void operator()(Scratch* scratch) const;
  };
  using Loan = std::unique_ptr<Scratch, GiveBack>;
  /// From a pool, since callers' threads are short-lived and fresh pages cost as much as coding them.
  static Loan borrow();

  ZSTD_CCtx* compressor(Search search);
  ZSTD_DCtx* decompressor();

  Buffer residuals;
  Buffer gaps;
  Buffer planes;
  /// For a frame that may not fit where it belongs.
  Buffer frame;
  /// For a second coding of a chunk.
  Buffer rival;

 private:
  struct Free {
    void operator()(ZSTD_CCtx* context) const { ZSTD_freeCCtx(context); }
    void operator()(ZSTD_DCtx* context) const { ZSTD_freeDCtx(context); }
  };
  std::unique_ptr<ZSTD_CCtx, Free> compressors_[3];
  std::unique_ptr<ZSTD_DCtx, Free> decompressor_;
};

}  // namespace mstore::coding
