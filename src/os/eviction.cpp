#include "os/eviction.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdio>
#include <map>
#include <utility>

#include "base/arithmetic.hpp"
#include "base/fork.hpp"
#include "os/pages.hpp"

// MADV_PAGEOUT never loses a write, but old kernels lack it, and it silently skips files that the caller can
// neither write nor owns. MADV_DONTNEED always works, and discards what was written to a private page.
namespace mstore::os {
namespace {

struct Addresses {
  std::uintptr_t begin;
  std::uintptr_t end;

  Addresses within(const Addresses& other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  bool advise(int advice) const {
    return begin >= end || os::advise({reinterpret_cast<const std::byte*>(begin), end - begin}, advice);
  }
};

Addresses pages_of(std::span<const std::byte> bytes) {
  const auto begin = reinterpret_cast<std::uintptr_t>(bytes.data());
  return {round_down(begin, page_size()), round_up(begin + bytes.size(), page_size())};
}

struct NotedMapping {
  Addresses pages;
  Access access;
  /// Each file's owner, by its path. Kept only for a copy-on-write mapping.
  std::map<std::string, uid_t> owners;
};

/// By where they end.
using NotedMappings = std::map<std::uintptr_t, NotedMapping>;

/// Made under the lock, which a fork respects, and never destroyed: threads may unmap while the process
/// exits.
constinit Guarded<NotedMappings*> noted_mappings;

/// Cut to `range`.
std::vector<NotedMapping> mappings_in(const Addresses& range) {
  std::vector<NotedMapping> found;
  const auto noted = noted_mappings.lock();
  if (*noted == nullptr) return found;
  for (auto at = (*noted)->upper_bound(range.begin);
       at != (*noted)->end() && at->second.pages.begin < range.end; ++at) {
    found.push_back({at->second.pages.within(range), at->second.access, at->second.owners});
  }
  return found;
}

/// The kernel's own rule for MADV_PAGEOUT.
class PageOutRights {
 public:
  bool cover(const NotedMapping& mapping) {
    return std::ranges::all_of(mapping.owners, [&](const auto& file) {
      const auto [verdict, fresh] = by_path_.try_emplace(file.first, file.second == ::geteuid());
      if (fresh && !verdict->second)
        verdict->second = ::faccessat(AT_FDCWD, file.first.c_str(), W_OK, AT_EACCESS) == 0;
      return verdict->second;
    });
  }

 private:
  std::map<std::string, bool> by_path_;
};

/// Drops the pages that are still the file's own. It looks at few at a time, since a first write between the
/// look and the drop would be lost. False if the kernel does not tell.
bool drop_unwritten_pages(std::span<const Addresses> ranges) {
  const File pagemap(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC), "");
  constexpr std::uint64_t present_and_of_file = std::uint64_t{1} << 63 | std::uint64_t{1} << 61;
  const std::uint64_t page = page_size();
  std::array<std::uint64_t, 512> entries{};
  for (const Addresses& range : ranges) {
    for (std::uintptr_t at = range.begin; at < range.end;) {
      const std::size_t count =
          std::min(entries.size() - at / page % entries.size(), (range.end - at) / page);
      const std::size_t length = count * sizeof entries[0];
      const auto offset = static_cast<off_t>(at / page * sizeof entries[0]);
      if (::pread(pagemap.descriptor(), entries.data(), length, offset) != static_cast<ssize_t>(length))
        return false;
      for (std::size_t first = 0, last = 0; first < count; first = ++last) {
        while (last < count && (entries[last] & present_and_of_file) == present_and_of_file) ++last;
        Addresses{at + first * page, at + last * page}.advise(MADV_DONTNEED);
      }
      at += count * page;
    }
  }
  return true;
}

/// Drops the kernel's areas that have no written page at all, each as soon as it is reported. This serves a
/// process that has changed its user, which may not open its own pagemap. `ranges` are sorted.
void drop_unwritten_areas(std::span<const Addresses> ranges) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> smaps(std::fopen("/proc/self/smaps", "re"),
                                                              std::fclose);
  Addresses area{};
  bool unwritten = false;
  bool line_start = true;
  std::array<char, 256> text{};
  while (smaps && !ranges.empty() && std::fgets(text.data(), text.size(), smaps.get()) != nullptr) {
    const std::string_view line = text.data();
    if (!std::exchange(line_start, line.ends_with('\n'))) continue;
    if (Addresses next{}; std::sscanf(text.data(), "%" SCNxPTR "-%" SCNxPTR, &next.begin, &next.end) == 2) {
      area = next;
      unwritten = false;
      while (!ranges.empty() && ranges.front().end <= area.begin) ranges = ranges.subspan(1);
    } else if (line.starts_with("Anonymous:")) {
      unwritten = line.ends_with(" 0 kB\n");
    } else if (line.starts_with("Swap:") && line.ends_with(" 0 kB\n") && unwritten) {
      for (std::size_t i = 0; i < ranges.size() && ranges[i].begin < area.end; ++i)
        ranges[i].within(area).advise(MADV_DONTNEED);
    }
  }
}

}  // namespace

void note_mapped_file(const Mapping& mapping, Access access, const File& file) {
  const Addresses pages = pages_of(mapping.bytes());
  struct stat status{};
  // Not under the lock, since a network file system may take its time.
  const bool has_owner = access == Access::copy_on_write && ::fstat(file.descriptor(), &status) == 0;
  const auto noted = noted_mappings.lock();
  if (*noted == nullptr) *noted = new NotedMappings;
  NotedMapping& entry = (*noted)->try_emplace(pages.end, NotedMapping{pages, access}).first->second;
  if (has_owner) entry.owners.try_emplace(file.path(), status.st_uid);
}

void forget_mapped_files(const Mapping& mapping) {
  // An empty one ends where its neighbour does.
  if (mapping.size() == 0) return;
  const auto noted = noted_mappings.lock();
  if (*noted != nullptr) (*noted)->erase(pages_of(mapping.bytes()).end);
}

void page_out(std::span<const std::span<const std::byte>> ranges) {
  PageOutRights rights;
  std::vector<Addresses> maybe_written;
  for (const std::span<const std::byte> range : ranges) {
    if (range.empty()) continue;
    const bool understood = advise(range, advice_page_out);
    for (const NotedMapping& mapping : mappings_in(pages_of(range))) {
      if (mapping.access == Access::read_only) {
        mapping.pages.advise(MADV_DONTNEED);
      } else if (!understood || !rights.cover(mapping)) {
        maybe_written.push_back(mapping.pages);
      }
    }
  }
  std::ranges::sort(maybe_written, {}, &Addresses::begin);
  if (!maybe_written.empty() && !drop_unwritten_pages(maybe_written)) drop_unwritten_areas(maybe_written);
}

}  // namespace mstore::os
