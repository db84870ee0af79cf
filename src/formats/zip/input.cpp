#include "formats/zip/input.hpp"

#include <zlib.h>

#include "formats/io/refusal.hpp"
#include "tensor/memory.hpp"

namespace mstore::zip {
namespace {

/// torch writes zero when it is told not to compute CRCs.
bool has_crc(const Entry& entry) {
  return entry.crc != 0;
}

void require_readable(const Entry& entry) {
  if (entry.readable) return;
  throw Unholdable("its member ", quote(entry.name),
                   " is encrypted, or compressed by a method other than deflate; zip it again without that");
}

}  // namespace

Buffer Input::buffer(const Entry& entry) {
  constexpr std::uint64_t most_inflated = std::uint64_t{4} << 30;
  require_readable(entry);
  if (!entry.deflated) {
    if (has_crc(entry)) inputs_.add_member({&file_, std::string(entry.name), entry.stored, entry.crc});
    checksummed_ &= has_crc(entry) || entry.size == 0;
    return file_.buffer(entry.stored);
  }
  if ((inflated_ += entry.size) > most_inflated) {
    throw Unholdable("it passes the limit of ", most_inflated,
                     " bytes on members that must be inflated in memory; zip it again without compression");
  }
  Buffer memory = allocate(entry.size, true);
  reader(entry)->read(0, {memory.data, entry.size});
  return memory;
}

Buffer Input::checked_buffer(const Entry& entry) {
  require_readable(entry);
  if (entry.deflated) return buffer(entry);
  const std::string_view bytes = entry.stored.read();
  if (has_crc(entry) && entry.crc != crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()))
    throw Malformed("its member ", quote(entry.name), " fails its CRC");
  return {nullptr, const_cast<std::byte*>(bytes_of(bytes).data()), bytes.size()};
}

std::shared_ptr<const ByteReader> Input::reader(const Entry& entry) const {
  require_readable(entry);
  return inflater(entry, file_.buffer(entry.stored).owner, file_.path());
}

std::string Input::head(const Entry& entry, std::uint64_t length) const {
  require_readable(entry);
  if (!entry.deflated) return std::string(entry.stored.head(length));
  std::string bytes(std::min(length, entry.size), '\0');
  reader(entry)->read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

}  // namespace mstore::zip
