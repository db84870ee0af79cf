#include "model/memory.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

#include "base/arithmetic.hpp"

namespace mstore {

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

}  // namespace mstore
