#pragma once

#include <functional>
#include <span>
#include <vector>

#include "remote/piece_reader.hpp"
#include "remote/routes.hpp"

namespace mstore::remote {

/// The chunks that this host has, for deltas to start from.
class LocalChunks {
 public:
  virtual ~LocalChunks() = default;

  /// Only a hint. For one thread at a time.
  virtual std::vector<bool> holds(std::span<const Digest> digests) = 0;
  /// False if it is missing or damaged after all. Thread-safe.
  virtual bool read(const Digest& digest, std::span<std::byte> out) = 0;
};

/// How one route ended.
struct Arrival {
  enum class Outcome : std::uint8_t {
    taken,
    missing_pack,
    /// A piece failed its checksum, perhaps only on the way.
    damaged_piece,
    /// What the host holds is not the base.
    wrong_base,
    /// Sound pieces gave other bytes than the chunk's.
    wrong_chunk,
  };
  Outcome outcome = Outcome::taken;
  /// In the route, the piece at fault.
  std::size_t piece = 0;
};

/// Fetches the routes' pieces, decodes them and checks each chunk's SHA-256, all at once and in bounded
/// memory. `take` has the position of a route and its chunk, on any thread, and says whether that was the one
/// meant.
std::vector<Arrival> download(const Call& call, Backend& backend, std::span<const Route> routes,
                              LocalChunks* local,
                              const std::function<bool(std::size_t, std::span<const std::byte>)>& take);

}  // namespace mstore::remote
