#include "os/scattered_writer.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "base/arithmetic.hpp"

namespace mstore::os {
namespace {

/// Calls `visit(offset, length)` for each part of a range that lies in one block.
template <typename Visit>
void split(std::uint64_t offset, std::uint64_t length, std::uint64_t block_size, Visit&& visit) {
  for (const std::uint64_t end = offset + length; offset < end; offset += length) {
    length = std::min(end - offset, block_size - offset % block_size);
    visit(offset, length);
  }
}

}  // namespace

ScatteredWriter::ScatteredWriter(const StagedFile& file, std::span<const Piece> pieces)
    : file_(file),
      size_(pieces.empty() ? 0 : pieces.back().offset + pieces.back().length),
      blocks_(divide_up(size_, block_size)) {
  for (const Piece& piece : pieces) {
    split(piece.offset, piece.length, block_size,
          [&](std::uint64_t offset, std::size_t length) { blocks_[offset / block_size].missing += length; });
  }
  // Only a speed-up, so a refusal is no error: the write itself will find a full disk.
  if (size_ > block_size) ::fallocate(file_.file().descriptor(), 0, 0, static_cast<off_t>(size_));
}

void ScatteredWriter::write(std::uint64_t offset, std::span<const std::byte> bytes) {
  split(offset, bytes.size(), block_size, [&](std::uint64_t at, std::size_t length) {
    write_in_block(at, bytes.subspan(at - offset, length));
  });
}

void ScatteredWriter::flush() {
  for (std::uint64_t start = 0; const Block& block : blocks_) {
    if (block.buffer)
      file_.file_system().write_all(file_.file(), start,
                                    block.buffer->bytes().first(std::min(block_size, size_ - start)));
    start += block_size;
  }
}

/// Null if the bytes go straight to the file.
std::shared_ptr<Mapping> ScatteredWriter::buffer_for(Block& block, std::size_t length) {
  const std::lock_guard lock(mutex_);
  if (block.buffer || block.piecemeal) return block.buffer;
  if (length == block_size || (spare_buffers_.empty() && buffers_ == most_buffers)) {
    block.piecemeal = true;
  } else if (spare_buffers_.empty()) {
    block.buffer = Mapping::anonymous(block_size, blocks_.size() > 1);
    ++buffers_;
  } else {
    block.buffer = std::move(spare_buffers_.back());
    spare_buffers_.pop_back();
  }
  return block.buffer;
}

void ScatteredWriter::write_in_block(std::uint64_t offset, std::span<const std::byte> bytes) {
  Block& block = blocks_[offset / block_size];
  const std::uint64_t start = round_down(offset, block_size);
  const std::shared_ptr<Mapping> buffer = buffer_for(block, bytes.size());
  if (buffer) {
    std::memcpy(buffer->data() + (offset - start), bytes.data(), bytes.size());
  } else {
    file_.file_system().write_all(file_.file(), offset, bytes);
  }
  {
    const std::lock_guard lock(mutex_);
    if ((block.missing -= bytes.size()) > 0) return;
  }
  if (buffer) {
    const std::size_t length = std::min(block_size, size_ - start);
    file_.file_system().write_all(file_.file(), start, buffer->bytes().first(length));
    // For the padding of the block that has it next.
    std::memset(buffer->data(), 0, length);
    const std::lock_guard lock(mutex_);
    spare_buffers_.push_back(std::move(block.buffer));
  }
  ::sync_file_range(file_.file().descriptor(), static_cast<off_t>(start), block_size, SYNC_FILE_RANGE_WRITE);
}

}  // namespace mstore::os
