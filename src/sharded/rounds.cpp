#include "sharded/rounds.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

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
    const Sharding::Piece* piece;
    /// If this is null, the bytes must be read from `tensor`.
    const std::byte* bytes;
    const TensorView* tensor;
  };

  ChunkAssembler(std::vector<Part> parts, const Sharding& sharding)
      : parts_(std::move(parts)), sharding_(sharding) {}

  /// Only for the whole chunk.
  void read(std::uint64_t /*offset*/, std::span<std::byte> out) const override {
    for (const Part& part : parts_) {
      const Sharding::Piece& piece = *part.piece;
      const Box box = sharding_.box(piece.shard);
      const std::uint64_t start = box.position(piece.offset);
      const bool has_gaps = box.position(piece.offset + piece.length - 1) - start >= piece.length;
      if (has_gaps) {
        scatter(part, box, out);
      } else if (part.bytes != nullptr) {
        std::memcpy(&out[start % chunk_size], part.bytes, piece.length);
      } else {
        part.tensor->read(piece.offset, out.subspan(start % chunk_size, piece.length));
      }
    }
  }

 private:
  static void scatter(const Part& part, const Box& box, std::span<std::byte> out) {
    const Sharding::Piece& piece = *part.piece;
    std::vector<std::byte> fetched(part.bytes == nullptr ? piece.length : 0);
    if (part.bytes == nullptr) part.tensor->read(piece.offset, fetched);
    const std::byte* bytes = part.bytes != nullptr ? part.bytes : fetched.data();
    box.for_each_run(piece.offset, piece.offset + piece.length,
                     [&](std::uint64_t own, std::uint64_t position, std::uint64_t length) {
                       std::memcpy(&out[position % chunk_size], bytes + (own - piece.offset), length);
                     });
  }

  std::vector<Part> parts_;
  const Sharding& sharding_;
};

/// Messages in one direction, in memory that every round uses.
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
  std::span<Link::Message> messages() { return messages_; }

 private:
  static std::uint64_t room_for(std::uint64_t length) { return round_up(length + 1, 64); }

  Buffer memory_;
  std::vector<Link::Message> messages_;
  std::map<std::uint32_t, std::byte*> next_;
};

class RoundRunner {
 public:
  RoundRunner(const Orders& orders, std::uint32_t rank, Party& party, Target& target)
      : orders_(orders), rank_(rank), party_(party), target_(target) {}

  void run() {
    std::span<const Orders::Send> sends = orders_.sends;
    std::span<const Orders::Chunk> chunks = orders_.chunks;
    OwnPieces own = orders_.own_pieces;
    for (const Orders::Round& round : orders_.rounds) {
      // A device reads ahead in the order that it is told.
      for (const Orders::Send& send : sends.first(round.sends))
        expect_read(*send.tensor, send.offset, send.length);
      const std::size_t own_count = await(chunks.first(round.chunks), own);
      exchange(sends.first(round.sends));
      if (round.chunks > 0) party_.attempt([&] { store(chunks.first(round.chunks), own); });
      sends = sends.subspan(round.sends);
      chunks = chunks.subspan(round.chunks);
      own = own.subspan(own_count);
    }
  }

 private:
  using OwnPieces = std::span<const TensorView* const>;

  /// Makes ready for the chunks' pieces, and returns how many of them are this rank's own.
  std::size_t await(std::span<const Orders::Chunk> chunks, OwnPieces own) {
    Mailbag::Lengths incoming;
    std::size_t own_count = 0;
    for (const Orders::Chunk& chunk : chunks) {
      for (const Sharding::Piece& piece : chunk.sharding->pieces(chunk.shape.index)) {
        if (piece.rank != rank_) {
          incoming[piece.rank] += piece.length;
        } else {
          expect_read(*own[own_count++], piece.offset, piece.length);
        }
      }
    }
    inbox_.lay_out(incoming);
    return own_count;
  }

  /// Many writers may want this rank's bytes at once, so it sends them in batches.
  void exchange(std::span<const Orders::Send> sends) {
    std::span<Link::Message> awaited = inbox_.messages();
    const auto turn_of = [&](const Link::Message& message) { return Orders::turn(message.peer, rank_); };
    std::ranges::sort(awaited, {}, turn_of);
    for (std::size_t count = batch_size(sends); count < sends.size(); count = batch_size(sends)) {
      const auto later =
          std::ranges::lower_bound(awaited, Orders::turn(rank_, sends[count].peer), {}, turn_of);
      exchange_batch(sends.first(count), {awaited.begin(), later});
      sends = sends.subspan(count);
      awaited = {later, awaited.end()};
    }
    exchange_batch(sends, awaited);
  }

  /// Whole messages. No one of them is too long, since its receiver takes no more.
  static std::size_t batch_size(std::span<const Orders::Send> sends) {
    std::uint64_t bytes = 0;
    for (std::size_t i = 0, message_start = 0; i < sends.size(); ++i) {
      if (sends[i].peer != sends[message_start].peer) message_start = i;
      bytes += sends[i].length;
      if (bytes > Orders::most_in_transit) return message_start;
    }
    return sends.size();
  }

  void exchange_batch(std::span<const Orders::Send> sends, std::span<const Link::Message> receives) {
    Mailbag::Lengths outgoing;
    for (const Orders::Send& send : sends) outgoing[send.peer] += send.length;
    outbox_.lay_out(outgoing);
    party_.attempt([&] {
      for (const Orders::Send& send : sends)
        send.tensor->read(send.offset, outbox_.next(send.peer, send.length));
    });
    for (const Link::Message& message : outbox_.messages())
      message.bytes.back() = party_.is_sound() ? sender_is_sound : sender_has_failed;
    party_.exchange(outbox_.messages(), receives);
    for (const Link::Message& message : receives) {
      if (message.bytes.back() != sender_is_sound) party_.note_peer_failure();
    }
  }

  void store(std::span<const Orders::Chunk> chunks, OwnPieces own_pieces) {
    std::vector<StorageData> data;
    std::vector<DType> dtypes;
    auto next_own = own_pieces.begin();
    for (const Orders::Chunk& chunk : chunks) {
      std::vector<ChunkAssembler::Part> parts;
      for (const Sharding::Piece& piece : chunk.sharding->pieces(chunk.shape.index)) {
        const TensorView* own = piece.rank == rank_ ? *next_own++ : nullptr;
        parts.push_back(
            {&piece,
             own != nullptr ? address_of(*own, piece.offset) : inbox_.next(piece.rank, piece.length).data(),
             own});
      }
      StorageData& one = data.emplace_back(StorageData{.size = chunk.shape.length(),
                                                       .whole_size = chunk.shape.storage_size,
                                                       .index_in_whole = chunk.shape.index});
      one.address = parts.size() == 1 ? parts[0].bytes : nullptr;
      if (one.address == nullptr)
        one.reader = std::make_shared<ChunkAssembler>(std::move(parts), *chunk.sharding);
      dtypes.push_back(chunk.dtype);
    }
    target_.store(data, dtypes);
  }

  const Orders& orders_;
  const std::uint32_t rank_;
  Party& party_;
  Target& target_;
  Mailbag outbox_;
  Mailbag inbox_;
};

}  // namespace

void carry_out(const Orders& orders, std::uint32_t rank, Party& party, Target& target) {
  RoundRunner(orders, rank, party, target).run();
}

}  // namespace mstore::sharded
