#pragma once

#include <functional>
#include <future>
#include <list>
#include <vector>

#include "remote/pieces.hpp"

namespace mstore::remote {

/// Gathers pieces into packs, and uploads those on other threads. Destroying it stops them. For one thread at
/// a time.
class PackWriter {
 public:
  /// `on_uploaded` may be empty; it is called on the uploading thread.
  PackWriter(const Call& call, Backend& backend, std::function<void(const Pack&)> on_uploaded = nullptr);
  PackWriter(const PackWriter&) = delete;
  PackWriter& operator=(const PackWriter&) = delete;
  ~PackWriter();

  /// Packs that are begun from now on are stamped at or above it.
  void set_floor(Stamp floor) { floor_ = floor; }
  /// About this many more bytes are to come. It sizes the packs so that an interruption wastes a small share.
  void expect(std::uint64_t bytes) { expected_ += bytes; }

  /// Returns the piece with its place. The call's progress advances by `progress` as its bytes go out. It
  /// waits while too many packs are on their way.
  Piece add(Piece piece, std::span<const std::byte> bytes, std::uint64_t progress);
  /// Starts to upload what it holds, and returns the tables of all the packs that are on their way.
  std::vector<PieceTable> seal();
  /// Uploads what it holds, and waits for every upload.
  void flush();
  /// The tables of the packs that have been uploaded since it was last asked.
  std::vector<PieceTable> take_uploaded();

 private:
  std::uint64_t pack_size() const;
  void send();
  void wait_until_at_most(std::size_t uploads);

  const Call call_;
  Backend& backend_;
  const std::function<void(const Pack&)> on_uploaded_;
  Stamp floor_ = 0;
  std::uint64_t expected_ = 0;

  // The pack that is being filled, if `pieces_` has any.
  Key key_;
  Buffer memory_;
  std::uint64_t filled_ = 0;
  std::uint64_t progress_ = 0;
  std::vector<Piece> pieces_;

  std::list<std::pair<PieceTable, std::future<void>>> uploads_;
  std::vector<PieceTable> uploaded_;
};

}  // namespace mstore::remote
