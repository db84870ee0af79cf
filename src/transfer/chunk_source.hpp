#pragma once

#include <span>
#include <string>

#include "base/digest.hpp"
#include "os/context.hpp"

namespace mstore {

struct WantedChunk {
  /// In the catalog; of equal chunks, the first.
  std::size_t number = 0;
  Digest digest;
  std::uint32_t length = 0;
};

struct ArrivingChunk {
  /// Its position among those that were wanted.
  std::size_t wanted = 0;
  std::span<const std::byte> bytes;
};

/// Where a source brings its chunks. Both calls are thread-safe, and throw once the transfer has failed or
/// been cancelled.
class ChunkReceiver {
 public:
  virtual ~ChunkReceiver() = default;

  virtual const Context& context() const = 0;
  /// Checks the chunks' hashes, and has done with their bytes when it returns. A chunk may come twice.
  virtual void take(std::span<const ArrivingChunk> chunks) = 0;
  /// For the thread that called `fetch`, every few tens of milliseconds while it only waits for others: the
  /// `Monitor` runs on no other, and could otherwise neither show progress nor stop the call.
  virtual void report() = 0;
};

/// The bytes of one catalog's chunks: in a store, in Spark's parcels, or wherever else.
class ChunkSource {
 public:
  virtual ~ChunkSource() = default;

  /// Brings every wanted chunk to `receiver`, in batches, in an order and on threads of its own choice. Those
  /// threads have ended when it returns or throws. `wanted` is in the catalog's order.
  virtual void fetch(std::span<const WantedChunk> wanted, ChunkReceiver& receiver) = 0;
  /// The message for a chunk that arrived with the wrong hash.
  virtual std::string damage_to(const WantedChunk& chunk) const = 0;
};

/// A source that can read any one chunk cheaply. It reads in the catalog's order, on all of the call's
/// threads.
class ReadingSource : public ChunkSource {
 public:
  void fetch(std::span<const WantedChunk> wanted, ChunkReceiver& receiver) final;

 protected:
  /// Thread-safe.
  virtual void read(const WantedChunk& chunk, std::span<std::byte> out) = 0;
};

}  // namespace mstore
