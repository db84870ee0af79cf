#include "os/direct.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "base/arithmetic.hpp"
#include "mstore/error.hpp"
#include "os/pages.hpp"

namespace mstore::os {

std::optional<File> reopen_direct(const File& file, bool writing) {
  const int descriptor = ::open(file.path().c_str(), (writing ? O_WRONLY : O_RDONLY) | O_DIRECT | O_CLOEXEC);
  if (descriptor < 0) return {};
  File reopened(descriptor, file.path());
  if (!reopened.status().same_file(file.status())) return {};
  return reopened;
}

std::span<const std::byte> read_uncached(const File& file, std::uint64_t offset, std::size_t length,
                                         std::vector<std::byte>& room) {
  const std::size_t lead = offset % direct_alignment;
  const std::size_t whole = round_up(lead + length, direct_alignment);
  room.resize(std::max(room.size(), whole + direct_alignment));
  const auto address = reinterpret_cast<std::uintptr_t>(room.data());
  std::byte* const start = room.data() + (round_up(address, direct_alignment) - address);
  const std::span<std::byte> wanted(start + lead, length);
  if (const std::optional<File> direct = reopen_direct(file, false)) {
    const ssize_t got =
        TEMP_FAILURE_RETRY(::pread(direct->descriptor(), start, whole, static_cast<off_t>(offset - lead)));
    if (got >= static_cast<ssize_t>(lead + length)) return wanted;
  }
  // No reading ahead, which a page that an earlier read brought in could also set off.
  ::posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_RANDOM);
  file.drop_cache(offset - lead, whole);
  // This also gives the error, if the cause was one.
  file.read(offset, wanted);
  file.drop_cache(offset - lead, whole);
  return wanted;
}

void write_out_and_drop(const File& file, std::uint64_t offset, std::uint64_t length) {
  const int failed =
      ::sync_file_range(file.descriptor(), static_cast<off_t>(offset), static_cast<off_t>(length),
                        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
  // The kernel tells of a failed write only once, so the final sync would not. A sandbox may lack the call.
  if (failed != 0 && errno != ENOSYS && errno != EPERM && errno != EINVAL)
    throw SystemError(errno, "write", file.path());
  file.drop_cache(offset, length);
}

bool is_cached(std::span<const std::byte> mapped) {
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(mapped.data()) % page_size();
  std::vector<unsigned char> pages(divide_up(lead + mapped.size(), page_size()));
  return ::mincore(const_cast<std::byte*>(mapped.data()) - lead, lead + mapped.size(), pages.data()) == 0 &&
         std::ranges::all_of(pages, [](unsigned char page) { return (page & 1) != 0; });
}

}  // namespace mstore::os
