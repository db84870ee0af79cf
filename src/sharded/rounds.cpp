#include "sharded/rounds.hpp"

#include <cstring>
#include <map>

#include "tensor/far_view.hpp"
#include "tensor/memory.hpp"

namespace mstore::sharded {
namespace {

/// A message ends in one of these, so that a failure soon stops the work of every rank.
constexpr std::byte sender_is_sound{1};
constexpr std::byte sender_has_failed{0};

/// Null if the bytes do not lie end to end in main memory.
const std::byte* address_of(const TensorView& tensor, std::uint64_t offset) {
  return !tensor.reader() && tensor.contiguous() ? tensor.data() + offset : nullptr;
}

/// Puts a chunk together from its pieces.
class ChunkAssembler final : public ByteReader {
 public:
  struct Part {
    const Orders::Piece* piece;
    /// If this is null, the bytes must be read from `tensor`.
    const std::byte* bytes;
    const TensorView* tensor;
  };

  ChunkAssembler(std::vector<Part> parts, DimsView boxes) : parts_(std::move(parts)), boxes_(boxes) {}

  /// Only for the whole chunk.
  void read(std::uint64_t /*offset*/, std::span<std::byte> out) const override {
    for (const Part& part : parts_) {
      const Orders::Piece& piece = *part.piece;
      if (piece.box != Orders::no_box) {
        scatter(part, out);
      } else if (part.bytes != nullptr) {
        std::memcpy(&out[piece.start], part.bytes, piece.length);
      } else {
        part.tensor->read(piece.offset, out.subspan(piece.start, piece.length));
      }
    }
  }

 private:
  void scatter(const Part& part, std::span<std::byte> out) const {
    const Orders::Piece& piece = *part.piece;
    std::vector<std::byte> fetched(part.bytes == nullptr ? piece.length : 0);
    if (part.bytes == nullptr) part.tensor->read(piece.offset, fetched);
    const std::byte* bytes = part.bytes != nullptr ? part.bytes : fetched.data();
    Box(boxes_.subspan(piece.box, piece.box_length))
        .for_each_run(piece.offset, piece.offset + piece.length,
                      [&](std::uint64_t own, std::uint64_t position, std::uint64_t length) {
                        std::memcpy(&out[position % chunk_size], bytes + (own - piece.offset), length);
                      });
  }

  std::vector<Part> parts_;
  DimsView boxes_;
};

/// The messages of one round in one direction, in memory that every round uses.
class Mailbag {
 public:
  /// By peer.
  using Lengths = std::map<std::uint32_t, std::uint64_t>;

  void lay_out(const Lengths& lengths) {
    std::uint64_t total = 0;
    for (const auto& [peer, length] : lengths) total += room_for(length);
    if (total > memory_.size) {
      memory_ = {};
      memory_ =
          allocate(total < chunk_size ? total : std::max(total, Orders::most_in_transit + chunk_size), true);
    }
    messages_.clear();
    for (std::byte* start = memory_.data; const auto& [peer, length] : lengths) {
      messages_.push_back({peer, {next_[peer] = start, length + 1}});
      start += room_for(length);
    }
  }

  /// The next bytes of this peer's message.
  std::span<std::byte> next(std::uint32_t peer, std::uint64_t length) {
    std::byte*& cursor = next_.at(peer);
    return {std::exchange(cursor, cursor + length), length};
  }
  std::span<const Link::Message> messages() const { return messages_; }

 private:
  static std::uint64_t room_for(std::uint64_t length) { return round_up(length + 1, 64); }

  Buffer memory_;
  std::vector<Link::Message> messages_;
  std::map<std::uint32_t, std::byte*> next_;
};

class RoundRunner {
 public:
  RoundRunner(const Orders& orders, std::span<const TensorView> tensors, std::uint32_t rank, Party& party,
              Target& target)
      : orders_(orders), tensors_(tensors), rank_(rank), party_(party), target_(target) {}

  void run() {
    std::span<const Orders::Send> sends = orders_.sends;
    std::span<const Orders::Chunk> chunks = orders_.chunks;
    std::span<const Orders::Piece> pieces = orders_.pieces;
    for (const Orders::Round& round : orders_.rounds) {
      std::size_t piece_count = 0;
      for (const Orders::Chunk& chunk : chunks.first(round.chunks)) piece_count += chunk.pieces;
      exchange(sends.first(round.sends), pieces.first(piece_count));
      if (round.chunks > 0) party_.attempt([&] { store(chunks.first(round.chunks), pieces); });
      sends = sends.subspan(round.sends);
      chunks = chunks.subspan(round.chunks);
      pieces = pieces.subspan(piece_count);
    }
  }

 private:
  void exchange(std::span<const Orders::Send> sends, std::span<const Orders::Piece> pieces) {
    Mailbag::Lengths outgoing;
    Mailbag::Lengths incoming;
    for (const Orders::Send& send : sends) {
      outgoing[send.peer] += send.length;
      expect_read(tensors_[send.tensor], send.offset, send.length);
    }
    for (const Orders::Piece& piece : pieces) {
      if (piece.rank != rank_) {
        incoming[piece.rank] += piece.length;
      } else {
        expect_read(tensors_[piece.tensor], piece.offset, piece.length);
      }
    }
    outbox_.lay_out(outgoing);
    inbox_.lay_out(incoming);
    party_.attempt([&] {
      for (const Orders::Send& send : sends)
        tensors_[send.tensor].read(send.offset, outbox_.next(send.peer, send.length));
    });
    for (const Link::Message& message : outbox_.messages())
      message.bytes.back() = party_.is_sound() ? sender_is_sound : sender_has_failed;
    party_.exchange(outbox_.messages(), inbox_.messages());
    for (const Link::Message& message : inbox_.messages()) {
      if (message.bytes.back() != sender_is_sound) party_.note_peer_failure();
    }
  }

  void store(std::span<const Orders::Chunk> chunks, std::span<const Orders::Piece> pieces) {
    std::vector<StorageData> data;
    std::vector<DType> dtypes;
    for (const Orders::Chunk& chunk : chunks) {
      std::vector<ChunkAssembler::Part> parts;
      for (const Orders::Piece& piece : pieces.first(chunk.pieces)) {
        const TensorView* own = piece.rank == rank_ ? &tensors_[piece.tensor] : nullptr;
        parts.push_back(
            {&piece,
             own != nullptr ? address_of(*own, piece.offset) : inbox_.next(piece.rank, piece.length).data(),
             own});
      }
      pieces = pieces.subspan(chunk.pieces);
      StorageData& one = data.emplace_back(StorageData{.size = chunk.shape.length(),
                                                       .whole_size = chunk.shape.storage_size,
                                                       .index_in_whole = chunk.shape.index});
      one.address = parts.size() == 1 ? parts[0].bytes : nullptr;
      if (one.address == nullptr)
        one.reader = std::make_shared<ChunkAssembler>(std::move(parts), orders_.boxes);
      dtypes.push_back(static_cast<DType>(chunk.dtype));
    }
    target_.store(data, dtypes);
  }

  const Orders& orders_;
  const std::span<const TensorView> tensors_;
  const std::uint32_t rank_;
  Party& party_;
  Target& target_;
  Mailbag outbox_;
  Mailbag inbox_;
};

}  // namespace

void carry_out(const Orders& orders, std::span<const TensorView> tensors, std::uint32_t rank, Party& party,
               Target& target) {
  RoundRunner(orders, tensors, rank, party, target).run();
}

}  // namespace mstore::sharded
