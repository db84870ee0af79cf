#include "formats/zip/archive.hpp"

#include <algorithm>
#include <unordered_set>

#include "formats/io/byte_cursor.hpp"
#include "mstore/limits.hpp"

namespace mstore::zip {
namespace {

void expect_signature(ByteCursor& cursor, std::string_view expected) {
  if (cursor.take(4) != expected) throw Malformed("there is no zip header at offset ", cursor.position() - 4);
}

struct Region {
  std::uint64_t size;
  std::uint64_t offset;

  /// Where two archives were written to one file, the second's offsets lead into the first.
  Region ending_at(std::uint64_t end) const {
    if (offset > end || size != end - offset)
      throw Malformed(
          "its zip directory is out of place, as when several archives are saved to one open file");
    return *this;
  }
};

constexpr std::size_t end_size = 22;

Region find_directory(Stretch bytes) {
  constexpr std::size_t locator_size = 20;
  // A comment of up to 64 KiB may follow the end record.
  const std::size_t reach = ends_as_archive(bytes) ? end_size : end_size + UINT16_MAX;
  const std::size_t from = bytes.size() - std::min<std::size_t>(bytes.size(), reach);
  const std::string_view tail = bytes.substr(from).read();
  const std::size_t found =
      tail.size() < end_size ? std::string_view::npos : tail.rfind(signature::end, tail.size() - end_size);
  if (found == std::string_view::npos)
    throw Malformed("it is a zip archive of ", bytes.size(), " bytes with no directory at its end");
  const std::size_t end = from + found;
  if (end < locator_size || !bytes.substr(end - locator_size).starts_with(signature::locator64)) {
    ByteCursor record(bytes, "its zip directory", end + 12);
    return Region{record.number<std::uint32_t>(), record.number<std::uint32_t>()}.ending_at(end);
  }
  const auto end64 = load_unaligned<std::uint64_t>(bytes.substr(end - locator_size + 8).head(8).data());
  ByteCursor record(bytes, "its zip directory", end64);
  expect_signature(record, signature::end64);
  Region{record.number<std::uint64_t>(), record.position()}.ending_at(end - locator_size);
  record.take(28);
  return Region{record.number<std::uint64_t>(), record.number<std::uint64_t>()}.ending_at(end64);
}

std::string_view zip64_values(std::string_view extra) {
  for (ByteCursor fields(extra, "a zip extra field"); fields.rest().size() >= 4;) {
    const auto id = fields.number<std::uint16_t>();
    const std::string_view body = fields.counted<std::uint16_t>();
    if (id == 1) return body;
  }
  return {};
}

Entry read_central_header(Stretch bytes, ByteCursor& directory) {
  Entry entry;
  expect_signature(directory, signature::central);
  directory.take(4);
  const auto flags = directory.number<std::uint16_t>();
  const auto method = directory.number<std::uint16_t>();
  directory.take(4);
  entry.crc = directory.number<std::uint32_t>();
  std::uint64_t stored_size = directory.number<std::uint32_t>();
  entry.size = directory.number<std::uint32_t>();
  const auto name_length = directory.number<std::uint16_t>();
  const auto extra_length = directory.number<std::uint16_t>();
  const auto comment_length = directory.number<std::uint16_t>();
  directory.take(8);
  std::uint64_t offset = directory.number<std::uint32_t>();
  entry.name = directory.take(name_length);
  ByteCursor wide(zip64_values(directory.take(extra_length)), "a zip64 field");
  directory.take(comment_length);
  for (std::uint64_t* value : {&entry.size, &stored_size, &offset}) {
    if (*value == UINT32_MAX && !wide.rest().empty()) *value = wide.number<std::uint64_t>();
  }
  entry.readable = (flags & 1) == 0 && (method == 0 || method == 8);
  entry.deflated = method == 8;

  // Streaming writers leave the sizes in the local header zero.
  ByteCursor local(bytes, "a zip member", offset);
  expect_signature(local, signature::local);
  local.take(22);
  const auto local_name_length = local.number<std::uint16_t>();
  const auto local_extra_length = local.number<std::uint16_t>();
  // No CRC covers a name.
  if (const std::string_view local_name = local.take(local_name_length); local_name != entry.name)
    throw Malformed("one member is named both ", quote(entry.name), " and ", quote(local_name));
  local.pass(local_extra_length);
  entry.stored = local.pass(stored_size);
  if (entry.readable &&
      (entry.deflated ? entry.size / best_deflate_ratio > stored_size : entry.size != stored_size))
    throw Malformed("its member ", quote(entry.name), " cannot hold ", entry.size, " bytes in ", stored_size);
  return entry;
}

}  // namespace

bool recognise(Stretch bytes) {
  return bytes.starts_with(signature::local) || bytes.starts_with(signature::end);
}

std::vector<Entry> entries(Stretch bytes) {
  const Region place = find_directory(bytes);
  ByteCursor directory(bytes, "its zip directory", place.offset);
  std::vector<Entry> found;
  std::vector<Stretch> ranges;
  std::unordered_set<std::string_view> names;
  while (directory.position() - place.offset < place.size) {
    const Entry entry = read_central_header(bytes, directory);
    if (!names.insert(entry.name).second) throw Malformed("it has two members named ", quote(entry.name));
    if (names.size() > limits::tensors)
      throw Unholdable("it passes the limit of ", limits::tensors, " members");
    if (!entry.name.ends_with('/')) found.push_back(entry);
    if (!entry.stored.empty()) ranges.push_back(entry.stored);
  }
  std::ranges::sort(ranges, {}, &Stretch::begin_address);
  const auto overlap = [](Stretch a, Stretch b) { return a.end_address() > b.begin_address(); };
  if (std::ranges::adjacent_find(ranges, overlap) != ranges.end()) throw Malformed("its zip members overlap");
  return found;
}

bool ends_as_archive(Stretch bytes) {
  return bytes.size() >= end_size && bytes.substr(bytes.size() - end_size).starts_with(signature::end);
}

std::optional<std::uint64_t> first_archive_length(Stretch bytes) {
  constexpr std::uint64_t step = 4096;
  std::string scratch;
  for (std::uint64_t start = 0; start < bytes.size(); start += step) {
    const std::string_view block = bytes.substr(start, step + end_size - 1).read_through(scratch);
    for (std::size_t at = block.find(signature::end); at < step && at + end_size <= block.size();
         at = block.find(signature::end, at + 1)) {
      // A member may hold the signature too. The directory ends here, or at the zip64 records.
      constexpr std::uint64_t zip64_records = 76;
      const std::uint64_t directory_end = std::uint64_t{load_unaligned<std::uint32_t>(&block[at + 12])} +
                                          load_unaligned<std::uint32_t>(&block[at + 16]);
      if (directory_end == start + at || directory_end + zip64_records == start + at)
        return start + at + end_size;
    }
  }
  return {};
}

bool holds(Stretch bytes, std::string_view suffix) {
  try {
    return recognise(bytes) && std::ranges::any_of(entries(bytes), [&](const Entry& entry) {
             return entry.name.ends_with(suffix);
           });
  } catch (const std::runtime_error&) {
    return false;
  }
}

}  // namespace mstore::zip
