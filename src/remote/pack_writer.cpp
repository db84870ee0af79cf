#include "remote/pack_writer.hpp"

#include <algorithm>
#include <cstring>

#include "model/description.hpp"
#include "os/mapping.hpp"

namespace mstore::remote {
namespace {

constexpr std::uint64_t smallest_pack = 8 << 20;
constexpr std::uint64_t usual_pack = 32 << 20;
/// At least what a piece takes in its pack's table.
constexpr std::uint64_t table_bytes_per_piece = 128;

}  // namespace

PackWriter::PackWriter(const Call& call, Backend& backend, std::function<void(const Pack&)> on_uploaded)
    : call_(call.branch()), backend_(backend), on_uploaded_(std::move(on_uploaded)) {}

PackWriter::~PackWriter() {
  call_.stop();
  uploads_.clear();
}

std::uint64_t PackWriter::pack_size() const {
  return std::clamp(expected_ / 64, smallest_pack, usual_pack);
}

Piece PackWriter::add(Piece piece, std::span<const std::byte> bytes, std::uint64_t progress) {
  if (pieces_.empty()) {
    key_ = Key::fresh(backend_, floor_);
    // Pages cost nothing until they are written, and go back to the system with the pack.
    const auto mapping = os::Mapping::anonymous(usual_pack + 2 * chunk_size, expected_ > chunk_size);
    memory_ = {mapping, mapping->data(), mapping->size(), true};
    filled_ = progress_ = 0;
  }
  piece.pack = key_;
  piece.offset = static_cast<std::uint32_t>(filled_);
  piece.length = static_cast<std::uint32_t>(bytes.size());
  std::memcpy(memory_.data + filled_, bytes.data(), bytes.size());
  filled_ += bytes.size();
  progress_ += progress;
  pieces_.push_back(piece);
  if (filled_ + pieces_.size() * table_bytes_per_piece >= pack_size()) send();
  return piece;
}

void PackWriter::send() {
  const auto connections =
      static_cast<unsigned>(std::clamp<std::uint64_t>(expected_ / pack_size() / 8, 3, 10));
  wait_until_at_most(net::connection_count(connections) - 1);
  Pack pack{key_, static_cast<std::uint32_t>(filled_)};
  PieceTableBuilder builder;
  builder.add(pack);
  for (const Piece& piece : std::exchange(pieces_, {})) builder.add(piece);
  const Object table = builder.finish(Kind::pack);
  std::ranges::copy(table.bytes(), memory_.data + pack.table_offset);
  pack.size = static_cast<std::uint32_t>(pack.table_offset + table.bytes().size());

  auto upload = [this, pack, progress = progress_, memory = std::exchange(memory_, {})]() mutable {
    const Buffer bytes = std::move(memory);
    std::int64_t sent = 0;
    std::int64_t shown = 0;
    const auto on_sent = [&](std::int64_t more) {
      const auto due = static_cast<std::int64_t>(static_cast<double>(sent += more) / pack.size *
                                                 static_cast<double>(progress));
      call_.advance(due - std::exchange(shown, due));
    };
    backend_.put(call_, pack.key.path(Kind::pack), {bytes.data, pack.size}, on_sent);
    if (on_uploaded_) on_uploaded_(pack);
  };
  uploads_.emplace_back(PieceTable::of_pack(table, pack), std::async(std::launch::async, std::move(upload)));
}

void PackWriter::wait_until_at_most(std::size_t uploads) {
  for (;; uploads_.front().second.wait_for(std::chrono::milliseconds(5))) {
    call_.report();
    for (auto upload = uploads_.begin(); upload != uploads_.end();) {
      if (upload->second.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
        ++upload;
        continue;
      }
      upload->second.get();
      uploaded_.push_back(std::move(upload->first));
      upload = uploads_.erase(upload);
    }
    if (uploads_.size() <= uploads) return;
  }
}

std::vector<PieceTable> PackWriter::seal() {
  if (!pieces_.empty()) send();
  std::vector<PieceTable> tables;
  for (const auto& upload : uploads_) tables.push_back(upload.first);
  return tables;
}

void PackWriter::flush() {
  if (!pieces_.empty()) send();
  wait_until_at_most(0);
}

std::vector<PieceTable> PackWriter::take_uploaded() {
  wait_until_at_most(uploads_.size());
  return std::exchange(uploaded_, {});
}

}  // namespace mstore::remote
