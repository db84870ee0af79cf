#pragma once

#include <sys/uio.h>

#include <vector>

#include "os/file.hpp"

namespace mstore::os {

/// Joins reads that nearly follow each other in a file into one call. The kernel sizes its read-ahead by the
/// call, so that is what keeps a disk busy.
class GatheredReads {
 public:
  /// `out` is filled by the time that `flush` returns. The file must stay open until then.
  void add(const File& file, std::uint64_t offset, std::span<std::byte> out);
  void flush();

 private:
  const File* file_ = nullptr;
  std::uint64_t start_ = 0;
  std::uint64_t end_ = 0;
  std::vector<iovec> pieces_;
  /// Takes the padding between two reads.
  std::vector<std::byte> discarded_;
};

}  // namespace mstore::os
