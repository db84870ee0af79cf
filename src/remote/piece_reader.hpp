#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "remote/pieces.hpp"

namespace mstore::remote {

/// Fetches pieces in few requests, on many connections, and checks each against its checksum.
struct PieceReader {
  using Bytes = std::unique_ptr<std::byte[]>;
  enum class Fault : std::uint8_t { missing_pack, damaged };

  /// Pieces are asked for a group at a time, so that those that are needed together arrive together.
  void add(const Piece& piece) { pieces.push_back(piece); }
  void end_group() { group_ends.push_back(pieces.size()); }

  /// Calls one of the two for each piece, with its position, on any thread. It advances the call's progress.
  void read(const Call& call, Backend& backend, const std::function<void(std::size_t, Bytes)>& take,
            const std::function<void(std::size_t, Fault)>& fail) const;

  std::vector<Piece> pieces;
  std::vector<std::size_t> group_ends;
};

/// The message for a piece that could not be had.
std::string describe_fault(const Backend& backend, const Piece& piece, PieceReader::Fault fault);

}  // namespace mstore::remote
