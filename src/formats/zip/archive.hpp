#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/io/stretch.hpp"
#include "mstore/tensor.hpp"

// Reading zip and zip64 archives in place. Faults are thrown as `Malformed` or `Unholdable`.
namespace mstore::zip {

namespace signature {
inline constexpr std::string_view local = "PK\3\4", central = "PK\1\2", end = "PK\5\6", end64 = "PK\6\6",
                                  locator64 = "PK\6\7";
}

inline constexpr std::uint64_t best_deflate_ratio = 1032;

struct Entry {
  std::string_view name;
  /// As it lies in the archive.
  Stretch stored;
  /// Once unpacked.
  std::uint64_t size = 0;
  std::uint32_t crc = 0;
  bool deflated = false;
  /// Not if it is encrypted, or compressed by another method.
  bool readable = true;
};

bool recognise(Stretch bytes);

/// The files, in the order of the central directory. Their names differ and their bytes do not overlap,
/// so deflate's own ratio bounds what an archive can expand to.
std::vector<Entry> entries(Stretch bytes);

/// Whether its last bytes are the end record, with no comment.
bool ends_as_archive(Stretch bytes);

/// For an archive that other bytes follow. Empty if it has no end.
std::optional<std::uint64_t> first_archive_length(Stretch bytes);

/// Whether `bytes` is a sound archive with a file whose name ends so.
bool holds(Stretch bytes, std::string_view suffix);

/// Inflates on demand, in bounded memory. Reading the last byte checks the CRC. `owner` keeps the archive
/// alive, and `path` is what a `FormatError` names.
std::shared_ptr<const ByteReader> inflater(const Entry& entry, std::shared_ptr<const void> owner,
                                           const std::string& path);

}  // namespace mstore::zip
