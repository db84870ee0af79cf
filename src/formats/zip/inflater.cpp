#include <zlib.h>

#include <algorithm>

#include "base/fork.hpp"
#include "formats/io/refusal.hpp"
#include "formats/zip/archive.hpp"

namespace mstore::zip {
namespace {

/// A place in a deflated member.
class InflateState {
 public:
  explicit InflateState(const Entry& entry) : entry_(entry) {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  InflateState(const InflateState& other)
      : entry_(other.entry_), consumed_(other.consumed_), position_(other.position_), crc_(other.crc_) {
    if (inflateCopy(&stream_, const_cast<z_stream*>(&other.stream_)) != Z_OK) throw std::bad_alloc();
  }
  InflateState& operator=(const InflateState&) = delete;
  ~InflateState() { inflateEnd(&stream_); }

  std::uint64_t position() const { return position_; }

  /// `out` is under 4 GiB.
  void fill(std::span<std::byte> out) {
    auto* first = reinterpret_cast<Bytef*>(out.data());
    stream_.next_out = first;
    stream_.avail_out = static_cast<uInt>(out.size());
    std::string scratch;
    while (stream_.avail_out > 0) {
      // Little more than the output can need, since what is left over is read again.
      const std::uint64_t wanted = std::min<std::uint64_t>(stream_.avail_out + 1024, 256 << 10);
      const std::string_view input = entry_.stored.substr(consumed_, wanted).read_through(scratch);
      stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(input.data()));
      stream_.avail_in = static_cast<uInt>(input.size());
      const int status = inflate(&stream_, Z_NO_FLUSH);
      consumed_ += input.size() - stream_.avail_in;
      if (status != Z_OK && (status != Z_STREAM_END || stream_.avail_out > 0))
        throw Malformed("its member ", quote(entry_.name), " does not inflate");
    }
    crc_ = crc32_z(crc_, first, out.size());
    position_ += out.size();
    if (position_ == entry_.size && crc_ != entry_.crc)
      throw Malformed("its member ", quote(entry_.name), " fails its CRC");
  }

 private:
  const Entry& entry_;
  z_stream stream_{};
  std::uint64_t consumed_ = 0;
  std::uint64_t position_ = 0;
  uLong crc_ = 0;
};

/// Deflate can only be read forwards, so it keeps checkpoints, at 1% of the size, for reads out of order.
class Inflater final : public ByteReader {
 public:
  Inflater(const Entry& entry, std::shared_ptr<const void> owner, std::string path)
      : name_(entry.name), entry_(entry), owner_(std::move(owner)), path_(std::move(path)) {
    entry_.name = name_;
  }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    const std::lock_guard lock(mutex_);
    std::unique_ptr<InflateState> state = state_before(offset);
    naming_file(path_, [&] {
      std::vector<std::byte> skipped(std::min<std::uint64_t>(offset - state->position(), 1 << 16));
      while (state->position() < offset)
        advance(*state, std::span(skipped).first(std::min(skipped.size(), offset - state->position())));
      advance(*state, out);
    });
    if (state->position() < entry_.size) latest_ = std::move(state);
  }

 private:
  static constexpr std::uint64_t spacing = 4 << 20;

  std::unique_ptr<InflateState> state_before(std::uint64_t offset) const {
    const std::size_t passed = std::min(offset / spacing, checkpoints_.size());
    if (latest_ && latest_->position() <= offset && latest_->position() >= passed * spacing)
      return std::move(latest_);
    return passed == 0 ? std::make_unique<InflateState>(entry_)
                       : std::make_unique<InflateState>(*checkpoints_[passed - 1]);
  }

  void advance(InflateState& state, std::span<std::byte> out) const {
    while (!out.empty()) {
      const std::size_t length = std::min(out.size(), spacing - state.position() % spacing);
      state.fill(out.first(length));
      out = out.subspan(length);
      if (state.position() == (checkpoints_.size() + 1) * spacing)
        checkpoints_.push_back(std::make_unique<InflateState>(state));
    }
  }

  /// The directory that it came from may be forgotten.
  std::string name_;
  Entry entry_;
  std::shared_ptr<const void> owner_;
  std::string path_;
  /// Guards the two below.
  mutable ForkSafeMutex mutex_;
  mutable std::unique_ptr<InflateState> latest_;
  mutable std::vector<std::unique_ptr<InflateState>> checkpoints_;
};

}  // namespace

std::shared_ptr<const ByteReader> inflater(const Entry& entry, std::shared_ptr<const void> owner,
                                           const std::string& path) {
  return std::make_shared<Inflater>(entry, std::move(owner), path);
}

}  // namespace mstore::zip
