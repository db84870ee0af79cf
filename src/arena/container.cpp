#include "arena/container.hpp"

#include <algorithm>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/parallel.hpp"
#include "base/text.hpp"
#include "os/file_system.hpp"
#include "tensor/memory.hpp"

namespace mstore {
namespace {

std::uint64_t header_checksum(const Header& header) {
  return Digest::of(std::as_bytes(std::span(&header, 1)).first(offsetof(Header, checksum))).low;
}

/// A hash of block hashes, so that all cores can check a large table.
Digest table_checksum(std::span<const std::byte> table) {
  constexpr std::size_t block = 1 << 20;
  std::vector<Digest> blocks(divide_up(table.size(), block));
  parallel_for(blocks.size(), table.size(), [&](std::size_t i) {
    blocks[i] = Digest::of(table.subspan(i * block, std::min(block, table.size() - i * block)));
  });
  return Digest::of(std::as_bytes(std::span(blocks)));
}

}  // namespace

Header header_for(std::string_view kind, std::uint64_t table_offset, std::span<const std::byte> table,
                  std::uint64_t label) {
  Header header{.table_offset = table_offset,
                .table_length = table.size(),
                .table_checksum = table_checksum(table),
                .label = label};
  std::ranges::copy(kind, header.magic.begin());
  header.checksum = header_checksum(header);
  return header;
}

Header read_header(const os::File& file, std::string_view expected_magic, std::uint64_t label) {
  const std::uint64_t size = file.status().size;
  if (size < header_size)
    throw_damaged(file.path(), cat("it has ", size, " bytes, and its header alone takes ", header_size));
  Header header;
  file.read(0, std::as_writable_bytes(std::span(&header, 1)));
  if (header.checksum != header_checksum(header)) throw_damaged(file.path(), "its header fails its checksum");
  if (header.version > format_version || header.required_features != 0) {
    throw UnsupportedError(cat(quote(file.path()), " comes from a later mstore (format version ",
                               header.version, ", required features ", header.required_features,
                               "); this one reads version ", format_version, ", so upgrade it"));
  }
  if (!std::ranges::equal(header.magic, expected_magic) || header.label != label) {
    throw_damaged(file.path(), "it holds the contents of another file");
  }
  if (header.version == 0 || header.table_offset < header_size || header.table_offset % 8 != 0 ||
      header.table_length >= FLATBUFFERS_MAX_BUFFER_SIZE) {
    throw_damaged(file.path(), "its header is malformed");
  }
  if (!fits(header.table_offset, header.table_length, size) ||
      header.table_offset + header.table_length != size) {
    throw_damaged(file.path(),
                  cat("it has ", size, " bytes and should have ", header.table_offset + header.table_length));
  }
  return header;
}

Table::Table(const os::File& file, const Header& header, bool may_map) : path_(file.path()) {
  if (may_map && header.table_length > (128 << 10)) {
    const std::uint64_t lead = header.table_offset % (2 << 20);
    const std::uint64_t length = lead + header.table_length;
    const auto mapping = os::Mapping::reserve(length, 0, os::Access::read_only);
    mapping->overlay(0, file, header.table_offset - lead, length);
    bytes_ = mapping->bytes().subspan(lead);
    if (os::populate(bytes_)) owner_ = mapping;
  }
  if (!owner_) {
    const Buffer copy = allocate(header.table_length, true);
    file.read(header.table_offset, {copy.data, copy.size});
    bytes_ = {copy.data, copy.size};
    owner_ = copy.owner;
  }
  if (table_checksum(bytes_) != header.table_checksum) throw_damaged(path_, "its table fails its checksum");
}

ContainerWriter::ContainerWriter(const os::StagedFile& file, bool durable)
    : file_(file), body_(file, durable) {
  body_.append(std::array<std::byte, header_size>{});
}

void ContainerWriter::finish(std::string_view kind, std::span<const std::byte> table, std::uint64_t label) {
  body_.pad_to(8);
  const Header header = header_for(kind, body_.size(), table, label);
  body_.append(table);
  body_.finish();
  file_.file_system().write_all(file_.file(), 0, std::as_bytes(std::span(&header, 1)));
}

}  // namespace mstore
