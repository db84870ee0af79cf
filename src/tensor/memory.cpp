#include "tensor/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "base/arithmetic.hpp"

namespace mstore {
namespace {

/// A multiple of every page size.
constexpr std::uint64_t release_unit = 64 << 10;

void release_pages(std::byte* data, std::uint64_t size) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uint64_t lead = round_up(address, release_unit) - address;
  ::madvise(data + lead, (size - lead) / release_unit * release_unit, MADV_DONTNEED);
}

}  // namespace

Buffer allocate(std::uint64_t size, bool filling) {
  constexpr std::uint64_t huge_page = 2 << 20;
  const std::uint64_t alignment = filling && size >= huge_page ? huge_page : 64;
  // calloc takes large blocks straight from the kernel, untouched.
  void* block = std::calloc(size + alignment, 1);
  if (block == nullptr) throw std::bad_alloc();
  const auto address = reinterpret_cast<std::uintptr_t>(block);
  std::byte* data = static_cast<std::byte*>(block) + (round_up(address, alignment) - address);
  if (alignment == huge_page) ::madvise(data, size / huge_page * huge_page, MADV_HUGEPAGE);
  return {std::shared_ptr<void>(block, std::free), data, size, true};
}

std::vector<Buffer> allocate_together(std::span<const std::uint64_t> sizes) {
  const auto is_large = [](std::uint64_t size) { return size >= 2 * release_unit; };
  // An empty buffer too has an address of its own.
  const auto room_for = [](std::uint64_t size) { return round_up(std::max<std::uint64_t>(size, 1), 64); };
  std::uint64_t total = 0;
  std::uint64_t large_total = 0;
  for (const std::uint64_t size : sizes) {
    add_saturating(total, room_for(size));
    if (is_large(size)) large_total += room_for(size);
  }
  if (total > PTRDIFF_MAX) throw std::bad_alloc();
  const Buffer whole = allocate(total, true);

  // Small ones go last, so that those which live on hold few pages.
  std::byte* next_large = whole.data;
  std::byte* next_small = whole.data + large_total;
  std::vector<Buffer> buffers;
  buffers.reserve(sizes.size());
  for (const std::uint64_t size : sizes) {
    std::byte*& next = is_large(size) ? next_large : next_small;
    Buffer& buffer = buffers.emplace_back(Buffer{whole.owner, next, size, true});
    next += room_for(size);
    if (!is_large(size)) continue;
    buffer.owner = std::shared_ptr<std::byte>(
        buffer.data, [size, kept = whole.owner](std::byte* data) { release_pages(data, size); });
  }
  return buffers;
}

}  // namespace mstore
