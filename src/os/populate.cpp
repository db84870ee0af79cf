#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "os/mapping.hpp"
#include "os/pages.hpp"

namespace mstore::os {
namespace {

/// Has the kernel copy a byte of each page into a pipe. Where a load would raise SIGBUS, it gets EFAULT.
bool touch_through_pipe(std::span<const std::byte> bytes) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) {
    advise(bytes, MADV_WILLNEED);
    return false;
  }
  const File read_end(ends[0], "");
  const File write_end(ends[1], "");
  const std::uint64_t page = page_size();
  auto next = reinterpret_cast<std::uintptr_t>(bytes.data());
  const std::uintptr_t end = next + bytes.size();
  // Within both IOV_MAX and the smallest pipe.
  constexpr std::size_t batch = 1024;
  std::array<iovec, batch> pieces{};
  std::array<char, batch> drained{};
  while (next < end) {
    int count = 0;
    for (iovec& piece : pieces) {
      if (next >= end) break;
      piece = {reinterpret_cast<void*>(next), 1};
      next += page - next % page;
      ++count;
    }
    if (TEMP_FAILURE_RETRY(::writev(ends[1], pieces.data(), count)) != count) return false;
    if (TEMP_FAILURE_RETRY(::read(ends[0], drained.data(), drained.size())) != count) return false;
  }
  return true;
}

}  // namespace

bool populate(std::span<const std::byte> bytes) {
  if (bytes.empty() || advise(bytes, advice_populate_read)) return true;
  // A sandbox may refuse advice that it does not know in its own way.
  const bool unknown = errno == EINVAL || errno == ENOSYS || errno == EPERM;
  return unknown && touch_through_pipe(bytes);
}

}  // namespace mstore::os
