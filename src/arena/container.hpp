#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/digest.hpp"
#include "model/description_format.hpp"
#include "os/block_writer.hpp"
#include "os/file.hpp"

// Every file that mstore writes is a header, a body and a FlatBuffer, its table.
namespace mstore {

inline constexpr std::uint32_t format_version = 1;
inline constexpr std::uint64_t header_size = 64;

namespace magic {
inline constexpr std::string_view model_file = "\x89MSTFILE";
inline constexpr std::string_view store = "\x89MSTSTOR";
inline constexpr std::string_view segment = "\x89MSTSEGM";
inline constexpr std::string_view manifest = "\x89MSTMANI";
inline constexpr std::string_view history = "\x89MSTHIST";
}  // namespace magic

struct Header {
  std::array<char, 8> magic{};
  std::uint32_t version = format_version;
  std::uint32_t required_features = 0;
  std::uint64_t table_offset = 0;
  std::uint64_t table_length = 0;
  Digest table_checksum;
  /// Part of the id that the file is named by, which shows up a file under the wrong name.
  std::uint64_t label = 0;
  std::uint64_t checksum = 0;
};
static_assert(sizeof(Header) == header_size && std::endian::native == std::endian::little);

Header header_for(std::string_view kind, std::uint64_t table_offset, std::span<const std::byte> table,
                  std::uint64_t label);

/// Checks the magic, the checksum, the version and the file's size.
Header read_header(const os::File& file, std::string_view expected_magic, std::uint64_t label = 0);

/// A table that has passed its checksum.
class Table {
 public:
  /// A large table is mapped, if that is allowed.
  Table(const os::File& file, const Header& header, bool may_map);

  template <typename Root>
  const Root& root() const {
    return verified_root<Root>(bytes_, path_);
  }

 private:
  std::shared_ptr<const void> owner_;
  std::span<const std::byte> bytes_;
  std::string path_;
};

/// Writes such a file from start to end.
class ContainerWriter {
 public:
  ContainerWriter(const os::StagedFile& file, bool durable);

  os::BlockWriter& body() { return body_; }
  /// The file is the caller's to sync.
  void finish(std::string_view kind, std::span<const std::byte> table, std::uint64_t label = 0);

 private:
  const os::StagedFile& file_;
  os::BlockWriter body_;
};

}  // namespace mstore
