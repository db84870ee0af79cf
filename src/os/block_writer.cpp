#include "os/block_writer.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>
#include <system_error>
#include <utility>

#include "base/arithmetic.hpp"
#include "mstore/error.hpp"
#include "os/direct.hpp"

namespace mstore::os {

BlockWriter::BlockWriter(const StagedFile& file, bool writeback)
    : file_system_(file.file_system()), file_(file.file()), writeback_(writeback) {}

BlockWriter::~BlockWriter() {
  stop();
}

void BlockWriter::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_came_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void BlockWriter::bypass_cache() {
  gather_current();
  uncached_ = true;
  direct_ = file_system_.open_direct(file_);
  direct_refused_ = !direct_;
}

void BlockWriter::append(std::span<const std::byte> bytes) {
  put(bytes.data(), bytes.size(), false);
}

void BlockWriter::lend(std::span<const std::byte> bytes) {
  // Short pieces are quicker copied, and the kernel takes only so many.
  const std::size_t shortest = uncached_ ? 64 << 10 : 2 << 10;
  if (bytes.size() < shortest || current().pieces.size() + 3 > IOV_MAX) return append(bytes);
  if (!uncached_) return put(bytes.data(), bytes.size(), true);

  // A direct write takes only whole pages, which must start where the file's do.
  const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
  if (size_ % direct_alignment != 0 || address % direct_alignment != 0) return append(bytes);
  const std::size_t whole = round_down(bytes.size(), direct_alignment);
  put(bytes.data(), whole, true);
  append(bytes.subspan(whole));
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
    if (uncached_) {
      std::vector<std::byte> room;
      std::ranges::copy(read_uncached(file_, offset, step, room), out.begin());
    } else {
      file_.read(offset, out.first(step));
    }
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
  try {
    if (threads_.size() < (uncached_ ? direct_threads : 1)) threads_.emplace_back(&BlockWriter::run, this);
  } catch (const std::system_error&) {
    if (threads_.empty()) throw;
  }
  {
    const std::lock_guard lock(mutex_);
    ++submitted_;
  }
  work_came_.notify_one();
  if (submitted_ >= depth) wait_until_written(submitted_ - depth + 1);
  current().pieces.clear();
}

void BlockWriter::wait_until_written(std::uint64_t blocks) {
  std::unique_lock lock(mutex_);
  work_done_.wait(lock, [&] { return written_ >= blocks || failure_; });
  if (failure_) std::rethrow_exception(failure_);
}

void BlockWriter::write_block(std::uint64_t number) {
  const std::uint64_t offset = number * block_size;
  std::vector<iovec>& pieces = blocks_[number % depth].pieces;
  if (pieces.empty()) return;
  if (uncached_ && write_direct(offset, pieces)) return;
  file_system_.write_all(file_, offset, pieces);
  if (uncached_) write_out_and_drop(file_, offset, block_size);
}

bool BlockWriter::write_direct(std::uint64_t offset, std::vector<iovec> pieces) {
  if (direct_refused_) return false;
  try {
    file_system_.write_all(*direct_, offset, pieces);
    return true;
  } catch (const SystemError& error) {
    // EFAULT: memory that a driver has mapped cannot be handed to a disk.
    if (error.code() != EINVAL && error.code() != EFAULT) throw;
    direct_refused_ = true;
    return false;
  }
}

void BlockWriter::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_came_.wait(lock, [&] { return taken_ < submitted_ || stopping_; });
    if (stopping_ || failure_) return;
    const std::uint64_t number = taken_++;
    lock.unlock();
    try {
      write_block(number);
      if (writeback_ && !uncached_) {
        ::sync_file_range(file_.descriptor(), static_cast<off_t>(number * block_size), block_size,
                          SYNC_FILE_RANGE_WRITE);
      }
    } catch (...) {
      lock.lock();
      if (!failure_) failure_ = std::current_exception();
      work_done_.notify_one();
      return;
    }
    lock.lock();
    blocks_[number % depth].done = true;
    while (std::exchange(blocks_[written_ % depth].done, false)) ++written_;
    work_done_.notify_one();
  }
}

void BlockWriter::finish() {
  wait_until_written(submitted_);
  stop();
  if (uncached_ && size_ % direct_alignment != 0) {
    // Not by `pad_to`, which could hand a full block to the threads. The last piece is a copy.
    const std::size_t padding = direct_alignment - size_ % direct_alignment;
    std::memset(staging() + size_ % block_size, 0, padding);
    current().pieces.back().iov_len += padding;
    allocated_ = std::max(allocated_, size_ + padding);
  }
  write_block(submitted_);
  if (allocated_ > size_) file_system_.truncate(file_, size_);
}

}  // namespace mstore::os
