#pragma once

#include <string>
#include <string_view>

#include "base/text.hpp"
#include "formats/io/unmapped_file.hpp"

namespace mstore {

/// Bytes in memory, or in a file that is not mapped. Cutting it reads nothing, so a parser pays only for what
/// it looks at.
class Stretch {
 public:
  Stretch() = default;
  Stretch(std::string_view in_memory) : addresses_(in_memory) {}
  explicit Stretch(UnmappedFile& file) : addresses_(file.addresses()), file_(&file) {}

  std::uint64_t size() const { return addresses_.size(); }
  bool empty() const { return addresses_.empty(); }
  /// For ordering and offsets only.
  const std::byte* begin_address() const { return bytes_of(addresses_).data(); }
  const std::byte* end_address() const { return begin_address() + size(); }

  Stretch substr(std::uint64_t offset, std::uint64_t length = UINT64_MAX) const {
    Stretch part = *this;
    part.addresses_ = addresses_.substr(offset, length);
    return part;
  }

  /// Valid while the model is being opened.
  std::string_view read() const { return file_ != nullptr ? file_->read(addresses_) : addresses_; }
  /// Up to `length` bytes from the start.
  std::string_view head(std::uint64_t length) const { return substr(0, length).read(); }
  bool starts_with(std::string_view prefix) const { return head(prefix.size()) == prefix; }

  /// In place, or else in `scratch`. Unlike `read` it keeps nothing, and serves any thread at any time.
  std::string_view read_through(std::string& scratch) const {
    if (file_ == nullptr) return addresses_;
    scratch.resize(size());
    file_->fetch(begin_address(), std::as_writable_bytes(std::span(scratch)));
    return scratch;
  }
  /// As `read_through`, except that a few bytes come from the blocks that `read` keeps.
  std::string_view read_once(std::string& scratch) const {
    return size() <= 4096 ? read() : read_through(scratch);
  }
  std::string copy() const {
    if (file_ == nullptr) return std::string(addresses_);
    std::string bytes;
    read_through(bytes);
    return bytes;
  }

 private:
  std::string_view addresses_;
  UnmappedFile* file_ = nullptr;
};

}  // namespace mstore
