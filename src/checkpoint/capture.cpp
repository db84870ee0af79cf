#include "checkpoint/capture.hpp"

#include <algorithm>
#include <new>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "checkpoint/streaming_copy.hpp"
#include "device/download.hpp"
#include "os/context.hpp"
#include "os/mapping.hpp"
#include "os/pages.hpp"

namespace mstore {
namespace {

std::uint64_t alignment_in_buffer(std::uint64_t size) {
  return size >= (64 << 10) ? CaptureBuffer::alignment : cache_line;
}

/// Otherwise each fork of a data loader would make every page fault again, and be copied.
std::shared_ptr<std::byte> unforked_pages(std::uint64_t size) {
  const std::shared_ptr<os::Mapping> mapping = os::Mapping::anonymous(size, true);
  os::advise(mapping->bytes(), MADV_DONTFORK);
  return {mapping, mapping->data()};
}

/// A file's `Bytes` may belong to a script, so the builder must not keep them.
Attachments without_files(const Attachments& attachments) {
  Attachments rest = attachments;
  rest.files.clear();
  return rest;
}

}  // namespace

std::byte* CaptureBuffer::at_least(std::uint64_t size) {
  if (memory_ && size_ >= size) return memory_.get();
  release();
  // With room for a log or a counter to grow, which costs nothing until it does.
  size_ = round_up(size + size / 64 + 1, 2 << 20);
  memory_ = unforked_pages(size_);
  return memory_.get();
}

std::vector<bool> CaptureBuffer::take_from_devices(std::span<const StorageData> storages,
                                                   std::span<const std::uint64_t> offsets) {
  return device::Download::land(storages, offsets, {memory_.get(), size_}, pin_);
}

void CaptureBuffer::release() {
  pin_.reset();
  memory_.reset();
}

Capture::Capture(const Value& tree, const Attachments& attachments) : builder_(without_files(attachments)) {
  for (const auto& [name, bytes] : attachments.files)
    builder_.attach(name, {bytes.view().size(), bytes_of(bytes.view()).data(), nullptr});
  storages_ = builder_.set_root(tree);
  for (StorageData& file : builder_.add_files()) storages_.push_back(std::move(file));
}

void Capture::copy_into(CaptureBuffer& buffer) {
  std::vector<std::uint64_t> offsets;
  offsets.reserve(storages_.size());
  std::uint64_t total = 0;
  for (const StorageData& storage : storages_) {
    total = offsets.emplace_back(round_up(total, alignment_in_buffer(storage.size)));
    add_saturating(total, storage.size);
    if (total > PTRDIFF_MAX / 2) throw std::bad_alloc();
  }
  std::byte* const base = buffer.at_least(total);
  const std::vector<bool> taken = buffer.take_from_devices(storages_, offsets);

  // By chunks, as a save in place reads them.
  std::vector<std::pair<std::size_t, std::uint64_t>> pieces;
  pieces.reserve(storages_.size() + total / chunk_size);
  for (std::size_t i = 0; i < storages_.size(); ++i) {
    for (std::uint64_t start = 0; !taken[i] && start < storages_[i].size; start += chunk_size)
      pieces.emplace_back(i, start);
  }
  Context::begin().parallel_for(pieces.size(), total, [&](std::size_t piece) {
    const auto [i, start] = pieces[piece];
    const StorageData& storage = storages_[i];
    const std::span<std::byte> out(base + offsets[i] + start, chunk_length(storage.size, start / chunk_size));
    storage.reader ? storage.read(start, out) : streaming_copy(out, storage.address + start);
  });
  for (std::size_t i = 0; i < storages_.size(); ++i)
    storages_[i] = {storages_[i].size, base + offsets[i], nullptr};
}

Description Capture::describe() {
  builder_.sort_names();
  return builder_.description();
}

}  // namespace mstore
