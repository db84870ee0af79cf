#include "os/mapping.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <boost/interprocess/mapped_region.hpp>
#include <cerrno>

#include "base/arithmetic.hpp"
#include "mstore/error.hpp"
#include "os/eviction.hpp"
#include "os/pages.hpp"

namespace mstore::os {
namespace {

namespace ipc = boost::interprocess;

constexpr std::uint64_t huge_page = 2 << 20;

// Half of the kernel's default limit; the rest is the program's.
std::atomic<std::int64_t> area_budget = 32000;
std::atomic<std::int64_t> areas_in_use = 0;

/// Stands in for `file_mapping`, which would reopen the path and leak its descriptor across exec.
struct Mappable {
  int descriptor;
  ipc::mapping_handle_t get_mapping_handle() const { return {descriptor, false}; }
};

/// A region that its `Mapping` unmaps. Unmapping it earlier would open a hole for another thread's mmap.
union EnclosedRegion {
  EnclosedRegion(Mappable file, ipc::mode_t mode, std::uint64_t offset, std::uint64_t length, void* address)
      : region(file, mode, static_cast<ipc::offset_t>(offset), length, address, MAP_FIXED | MAP_NORESERVE) {}
  ~EnclosedRegion() {}  // NOLINT(modernize-use-equals-default): the default would be deleted

  ipc::mapped_region region;
};

/// FUSE refuses to share a file that it opens with direct_io. That is tried out elsewhere, because a fixed
/// mapping that fails leaves a hole, which another thread's mmap could take before a second attempt.
bool can_share(const File& file) {
  thread_local std::array<Status, 64> known_to_share;
  const Status status = file.status();
  Status& known = known_to_share[status.inode % known_to_share.size()];
  if (known.same_file(status) && known.modified == status.modified) return true;
  void* trial = ::mmap(nullptr, 1, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (trial == MAP_FAILED) return errno != ENODEV;
  ::munmap(trial, 1);
  known = status;
  return true;
}

ipc::mode_t mode_for(const File& file, Access access) {
  if (access == Access::copy_on_write) return ipc::copy_on_write;
  return can_share(file) ? ipc::read_only : ipc::read_private;
}

}  // namespace

Mapping::Mapping(std::byte* data, std::uint64_t size, Access access)
    : data_(data), size_(size), access_(access) {
  areas_in_use += areas_;
}

Mapping::~Mapping() {
  forget_mapped_files(*this);
  ::munmap(data_, std::max<std::uint64_t>(size_, 1));
  areas_in_use -= areas_;
}

std::shared_ptr<Mapping> Mapping::reserve(std::uint64_t size, std::uint64_t phase, Access access) {
  const std::uint64_t length = round_up(std::max<std::uint64_t>(size, 1), page_size());
  const std::uint64_t slack = size >= huge_page ? huge_page : 0;
  void* start =
      ::mmap(nullptr, length + slack, access == Access::read_only ? PROT_READ : PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  auto* data = static_cast<std::byte*>(start);
  if (slack > 0) {
    const std::uint64_t lead = (phase - reinterpret_cast<std::uintptr_t>(start)) % huge_page;
    if (lead > 0) ::munmap(data, lead);
    data += lead;
    ::munmap(data + length, slack - lead);
  }
  return std::shared_ptr<Mapping>(new Mapping(data, size, access));
}

std::shared_ptr<Mapping> Mapping::anonymous(std::uint64_t size, bool huge_pages) {
  std::shared_ptr<Mapping> mapping = reserve(size, 0, Access::copy_on_write);
  if (huge_pages) advise(mapping->bytes(), MADV_HUGEPAGE);
  return mapping;
}

std::shared_ptr<Mapping> Mapping::of(const File& file, std::uint64_t size, Access access) {
  std::shared_ptr<Mapping> mapping = reserve(size, 0, access);
  if (size > 0) mapping->overlay(0, file, 0, size);
  return mapping;
}

void Mapping::overlay(std::uint64_t position, const File& file, std::uint64_t offset, std::uint64_t length) {
  try {
    const EnclosedRegion enclosed({file.descriptor()}, mode_for(file, access_), offset, length,
                                  data_ + position);
  } catch (const ipc::interprocess_exception& error) {
    throw SystemError(error.get_native_error(), "map", file.path());
  }
  note_mapped_file(*this, access_, file);
  if (length >= huge_page) advise({data_ + position, length}, MADV_HUGEPAGE);
  if (length < size_) {
    // The zeros left before it are an area too.
    const std::int64_t added = position > overlaid_end_ ? 2 : 1;
    overlaid_end_ = position + length;
    areas_ += added;
    areas_in_use += added;
  }
}

bool mapping_budget_allows(std::uint64_t areas) {
  return areas_in_use + static_cast<std::int64_t>(areas) <= area_budget;
}

std::int64_t set_mapping_budget(std::int64_t areas) {
  return area_budget.exchange(areas);
}

}  // namespace mstore::os
