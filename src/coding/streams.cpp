#include "coding/streams.hpp"

#include <zstd.h>
#include <zstd_errors.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "coding/sample.hpp"

namespace mstore::coding {
namespace {

enum StreamKind : std::uint8_t { raw_kind, constant_kind, frame_kind };

/// In items. A plane is then one block of zstd's, and a block's planes stay in a core's cache.
constexpr std::size_t block_size = 1 << 17;
/// Below this, a frame's headers and table outweigh what it saves.
constexpr std::size_t shortest_framed = 24;

}  // namespace

void StreamWriter::byte(std::uint8_t value) {
  const std::byte one{value};
  bytes({&one, 1});
}

void StreamWriter::bytes(std::span<const std::byte> bytes) {
  fits_ = fits_ && bytes.size() <= out_.size() - size_;
  if (!fits_) return;
  std::copy(bytes.begin(), bytes.end(), out_.data() + size_);
  size_ += bytes.size();
}

void StreamWriter::number(std::size_t value) {
  for (; value >= 128; value >>= 7) byte(static_cast<std::uint8_t>(value | 128));
  byte(static_cast<std::uint8_t>(value));
}

void StreamWriter::stream(std::span<const std::byte> bytes, Search search) {
  if (!fits_) return;
  if (std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0) {
    byte(constant_kind);
    return this->bytes(bytes.first(1));
  }
  if (bytes.size() >= shortest_framed) {
    const Sample sample(bytes.data(), bytes.size(), 1);
    const Texture texture = texture_of({sample.data(), sample.count()});
    if (texture == Texture::runs && search == Search::nothing) search = Search::runs;
    if (texture != Texture::random && try_frame(bytes, search)) return;
  }
  raw_stream(bytes);
}

void StreamWriter::raw_stream(std::span<const std::byte> bytes) {
  byte(raw_kind);
  this->bytes(bytes);
}

bool StreamWriter::try_frame(std::span<const std::byte> bytes, Search search) {
  // zstd codes differently when it is nearly out of room, so it gets two blocks more than we could use.
  const std::size_t room = out_.size() - size_;
  const std::size_t capacity = std::min(ZSTD_compressBound(bytes.size()), room + 2 * ZSTD_BLOCKSIZE_MAX);
  const bool in_place = capacity < room;
  std::byte* frame = in_place ? out_.data() + size_ + 1 : scratch_.frame.at_least(capacity);
  const std::size_t size =
      ZSTD_compress2(scratch_.compressor(search), frame, capacity, bytes.data(), bytes.size());
  if (ZSTD_getErrorCode(size) == ZSTD_error_memory_allocation) throw std::bad_alloc();
  // A slighter saving is not worth the time that every reader would spend on it.
  if (ZSTD_isError(size) != 0 || size >= bytes.size() - bytes.size() / 25) return false;
  byte(frame_kind);
  if (in_place) {
    size_ += size;
  } else {
    this->bytes({frame, size});
  }
  return true;
}

void StreamWriter::array(const std::byte* items, std::size_t count, unsigned width, Split split,
                         Search search, unsigned raw_planes) {
  std::byte* planes = scratch_.planes.at_least(std::min(count, block_size) * width);
  for (std::size_t first = 0; first < count && fits_; first += block_size) {
    const std::size_t size = std::min(block_size, count - first);
    split(items + first * width, size, planes);
    for (unsigned k = 0; k < width; ++k) {
      const std::span plane(planes + k * size, size);
      (raw_planes >> k & 1) != 0 ? raw_stream(plane) : stream(plane, search);
    }
  }
}

std::optional<std::uint8_t> StreamReader::byte() {
  const std::byte* one = bytes(1);
  return one != nullptr ? std::optional(static_cast<std::uint8_t>(*one)) : std::nullopt;
}

const std::byte* StreamReader::bytes(std::size_t size) {
  if (size > rest_.size()) return nullptr;
  const std::byte* start = rest_.data();
  rest_ = rest_.subspan(size);
  return start;
}

std::optional<std::size_t> StreamReader::number(std::size_t most) {
  std::uint64_t value = 0;
  for (unsigned shift = 0; shift < 35; shift += 7) {
    const auto next = byte();
    if (!next) break;
    value |= std::uint64_t{*next & 127U} << shift;
    if (value > most) break;
    if (*next < 128) return value;
  }
  return std::nullopt;
}

const std::byte* StreamReader::stream(std::span<std::byte> room) {
  const auto kind = byte();
  if (kind == raw_kind) return bytes(room.size());
  if (kind == frame_kind) return frame(room) ? room.data() : nullptr;
  const auto value = kind == constant_kind ? byte() : std::nullopt;
  if (!value) return nullptr;
  std::memset(room.data(), *value, room.size());
  return room.data();
}

bool StreamReader::frame(std::span<std::byte> out) {
  // This keeps out skippable frames, and the decoders of zstd's early formats.
  constexpr std::uint32_t magic = ZSTD_MAGICNUMBER;
  if (rest_.size() < sizeof magic || std::memcmp(rest_.data(), &magic, sizeof magic) != 0) return false;
  const std::size_t size = ZSTD_findFrameCompressedSize(rest_.data(), rest_.size());
  if (ZSTD_isError(size) != 0) return false;
  // In one call zstd allocates no window, whatever the frame asks for.
  return ZSTD_decompressDCtx(scratch_.decompressor(), out.data(), out.size(), bytes(size), size) ==
         out.size();
}

bool StreamReader::array(std::byte* items, std::size_t count, unsigned width, Join join) {
  std::byte* room = scratch_.planes.at_least(std::min(count, block_size) * width);
  for (std::size_t first = 0; first < count; first += block_size) {
    const std::size_t size = std::min(block_size, count - first);
    const std::byte* planes[8];
    for (unsigned k = 0; k < width; ++k) {
      planes[k] = stream({room + k * size, size});
      if (planes[k] == nullptr) return false;
    }
    join(planes, size, items + first * width);
  }
  return true;
}

}  // namespace mstore::coding
