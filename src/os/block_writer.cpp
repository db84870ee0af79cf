#include "os/block_writer.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "base/arithmetic.hpp"

namespace mstore::os {

BlockWriter::BlockWriter(const StagedFile& file, bool writeback)
    : file_system_(file.file_system()), file_(file.file()), writeback_(writeback) {}

BlockWriter::~BlockWriter() {
  stop();
}

void BlockWriter::stop() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void BlockWriter::append(std::span<const std::byte> bytes) {
  put(bytes.data(), bytes.size(), false);
}

void BlockWriter::lend(std::span<const std::byte> bytes) {
  // Short pieces are copied, which keeps a block's list of pieces under the kernel's limit.
  put(bytes.data(), bytes.size(), bytes.size() >= (16 << 10));
}

void BlockWriter::pad_to(std::uint64_t alignment) {
  put(nullptr, round_up(size_, alignment) - size_, false);
}

std::byte* BlockWriter::staging() {
  if (!current().staging) current().staging = Mapping::anonymous(block_size, submitted_ > 0);
  return current().staging->data();
}

void BlockWriter::put(const std::byte* bytes, std::size_t length, bool lent) {
  while (length > 0) {
    const std::size_t filled = size_ % block_size;
    const std::size_t step = std::min(length, block_size - filled);
    auto* start = const_cast<std::byte*>(bytes);
    if (lent) {
      last_lent_block_ = submitted_ + 1;
    } else {
      start = staging() + filled;
      bytes != nullptr ? std::memcpy(start, bytes, step) : std::memset(start, 0, step);
    }
    std::vector<iovec>& pieces = current().pieces;
    if (!pieces.empty() && static_cast<std::byte*>(pieces.back().iov_base) + pieces.back().iov_len == start) {
      pieces.back().iov_len += step;
    } else {
      pieces.push_back({start, step});
    }
    size_ += step;
    length -= step;
    if (bytes != nullptr) bytes += step;
    if (size_ % block_size == 0) submit();
  }
}

void BlockWriter::gather_current() {
  std::vector<iovec>& pieces = current().pieces;
  if (pieces.empty()) return;
  std::byte* at = staging();
  for (const iovec& piece : pieces) {
    if (piece.iov_base != at) std::memcpy(at, piece.iov_base, piece.iov_len);
    at += piece.iov_len;
  }
  pieces = {{staging(), size_ % block_size}};
}

void BlockWriter::settle() {
  gather_current();
  wait_until_written(std::min(last_lent_block_, submitted_));
}

void BlockWriter::read(std::uint64_t offset, std::span<std::byte> out) {
  const std::uint64_t in_file = submitted_ * block_size;
  if (offset < in_file) {
    const std::size_t step = std::min<std::uint64_t>(out.size(), in_file - offset);
    wait_until_written(divide_up(offset + step, block_size));
    file_.read(offset, out.first(step));
    offset += step;
    out = out.subspan(step);
  }
  if (out.empty()) return;
  gather_current();
  std::memcpy(out.data(), staging() + (offset - in_file), out.size());
}

void BlockWriter::submit() {
  if (size_ > allocated_ && expected_end_ > size_) {
    // Only a speed-up, so a refusal is no error: the write itself will find a full disk.
    // The hint is only a bound, so the file never takes more than twice what it holds.
    const std::uint64_t ahead = std::min<std::uint64_t>(size_, 256 << 20);
    const std::uint64_t end = round_up(std::min(expected_end_, size_ + ahead), block_size);
    ::fallocate(file_.descriptor(), 0, static_cast<off_t>(allocated_), static_cast<off_t>(end - allocated_));
    allocated_ = end;
  }
  if (!thread_.joinable()) thread_ = std::thread(&BlockWriter::run, this);
  {
    const std::lock_guard lock(mutex_);
    ++submitted_;
  }
  changed_.notify_all();
  if (submitted_ >= depth) wait_until_written(submitted_ - depth + 1);
  current().pieces.clear();
}

void BlockWriter::wait_until_written(std::uint64_t blocks) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return written_ >= blocks || failure_; });
  if (failure_) std::rethrow_exception(failure_);
}

void BlockWriter::write_block(std::uint64_t number) {
  file_system_.write_all(file_, number * block_size, blocks_[number % depth].pieces);
}

void BlockWriter::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return written_ < submitted_ || stopping_; });
    if (stopping_) return;
    const std::uint64_t number = written_;
    lock.unlock();
    try {
      write_block(number);
    } catch (...) {
      lock.lock();
      failure_ = std::current_exception();
      changed_.notify_all();
      return;
    }
    if (writeback_) {
      ::sync_file_range(file_.descriptor(), static_cast<off_t>(number * block_size), block_size,
                        SYNC_FILE_RANGE_WRITE);
    }
    lock.lock();
    ++written_;
    changed_.notify_all();
  }
}

void BlockWriter::finish() {
  wait_until_written(submitted_);
  stop();
  write_block(submitted_);
  if (allocated_ > size_) file_system_.truncate(file_, size_);
}

}  // namespace mstore::os
