#include "formats/io/unmapped_file.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "base/arithmetic.hpp"
#include "base/text.hpp"

namespace mstore {

UnmappedFile::UnmappedFile(HeldFile file)
    : file_(std::move(file)), addresses_(os::Mapping::reserve(file_.size(), 0, os::Access::read_only)) {
  // Left readable, they would pass for a file of zeros.
  if (::mprotect(addresses_->data(), addresses_->size(), PROT_NONE) != 0) throw std::bad_alloc();
}

std::string_view UnmappedFile::addresses() const {
  return text_of(addresses_->bytes());
}

void UnmappedFile::fetch(const std::byte* address, std::span<std::byte> out) const {
  file_.open()->read(static_cast<std::uint64_t>(address - addresses_->data()), out);
}

std::string_view UnmappedFile::read(std::string_view part) {
  if (part.empty()) return "";
  const auto offset = static_cast<std::uint64_t>(part.data() - addresses().data());
  if (const auto after = windows_.upper_bound(offset); after != windows_.begin()) {
    const auto& [start, window] = *std::prev(after);
    if (fits(offset - start, part.size(), window.size())) return window.substr(offset - start, part.size());
  }
  // Whole blocks, since a parser asks for a few bytes at a time.
  constexpr std::uint64_t block = 4096;
  const std::uint64_t start = round_down(offset, block);
  std::string bytes(std::min(round_up(offset + part.size(), block), addresses_->size()) - start, '\0');
  file_.open()->read(start, std::as_writable_bytes(std::span(bytes)));
  // Those that start within it would hide it.
  windows_.erase(windows_.lower_bound(start), windows_.lower_bound(start + bytes.size()));
  const std::string_view window = windows_[start] = kept_.emplace_back(std::move(bytes));
  return window.substr(offset - start, part.size());
}

void UnmappedFile::forget() {
  windows_.clear();
  kept_.clear();
}

}  // namespace mstore
