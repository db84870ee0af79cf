#include "remote/object.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "model/description_format.hpp"
#include "tensor/memory.hpp"

namespace mstore::remote {
namespace {

constexpr std::array<char, 8> object_magic{'M', 'S', 'R', 'E', 'M', 'O', 'T', 'E'};

struct ObjectHeader {
  std::array<char, 8> magic = object_magic;
  /// Of all that follows it.
  Sha256 sum;
  std::uint32_t version = format_version;
  std::uint32_t kind = 0;
};
static_assert(sizeof(ObjectHeader) == 48);

void require_magic(const Buffer& bytes, const std::string& origin) {
  if (std::memcmp(bytes.data, object_magic.data(), object_magic.size()) != 0)
    throw_damaged_object(origin, "it does not start as mstore's objects do");
}

Sha256 sum_of(const Buffer& bytes) {
  return Sha256::of(std::span(bytes.data, bytes.size).subspan(offsetof(ObjectHeader, version)));
}

}  // namespace

const char* folder_of(Kind kind) {
  return std::array{
      "", "histories", "manifests", "indexes", "packs", "probes"}[static_cast<std::size_t>(kind)];
}

Stamp stamp_now(const Backend& backend) {
  const auto since = std::chrono::duration_cast<std::chrono::microseconds>(backend.now().time_since_epoch());
  return static_cast<Stamp>(std::max<std::int64_t>(since.count(), 0));
}

Key Key::fresh(const Backend& backend, Stamp floor) {
  return {Digest::random(), std::max(stamp_now(backend), floor)};
}

std::optional<Key> Key::parse(std::string_view name) {
  const std::size_t dash = name.find('-');
  const std::optional<Digest> random = Digest::parse(name.substr(0, dash));
  if (!random || dash == std::string_view::npos) return {};
  Key key{*random};
  std::from_chars(name.data() + dash + 1, name.data() + name.size(), key.stamp);
  return key.name() == name ? std::optional(key) : std::nullopt;
}

std::string Key::name() const {
  return cat(random.hex(), "-", stamp);
}

std::string Key::path(Kind kind) const {
  return cat(folder_of(kind), "/", name());
}

std::string origin_of(const Backend& backend, const std::string& path) {
  return cat(backend.location(), "/", path);
}

void throw_damaged_object(const std::string& origin, const std::string& cause) {
  throw CorruptError(cat("'", printable(origin), "' is damaged: ", cause,
                         "; restore it from a copy, or see what verify says of the remote"));
}

void throw_missing_object(const std::string& origin) {
  throw MissingObject(cat("'", printable(origin), "' is missing, though the remote's root needs it; if this ",
                          "is a copy that is still being made, try again later, or else restore it"));
}

Object Object::wrap(Kind kind, const flatbuffers::FlatBufferBuilder& table) {
  if (table.GetSize() > most_bytes - sizeof(ObjectHeader))
    throw UnsupportedError(cat("a remote's record would be over the limit of ", most_bytes, " bytes"));
  const Buffer bytes = allocate(sizeof(ObjectHeader) + table.GetSize(), true);
  ObjectHeader header{.kind = static_cast<std::uint32_t>(kind)};
  std::memcpy(bytes.data, &header, sizeof header);
  std::ranges::copy(finished_bytes(table), bytes.data + sizeof header);
  header.sum = sum_of(bytes);
  std::memcpy(bytes.data, &header, sizeof header);
  return {bytes, "a new record"};
}

Object Object::check(Kind kind, Buffer bytes, std::string origin) {
  if (bytes.size < sizeof(ObjectHeader)) throw_damaged_object(origin, "it is cut short");
  const auto header = load_unaligned<ObjectHeader>(bytes.data);
  require_magic(bytes, origin);
  if (header.sum != sum_of(bytes)) throw_damaged_object(origin, "it fails its checksum");
  if (header.version != format_version) {
    throw UnsupportedError(cat(quote(origin), " is from a later mstore, in version ", header.version,
                               " of the remote format, and this one reads version ", format_version,
                               "; upgrade mstore"));
  }
  if (header.kind != static_cast<std::uint32_t>(kind))
    throw_damaged_object(origin, "it is another kind of object");
  return {std::move(bytes), std::move(origin)};
}

Object Object::fetch(const Call& call, Backend& backend, Kind kind, const Key& key, const ByteRange& range) {
  const std::string origin = origin_of(backend, key.path(kind));
  if (range.length == 0 || range.length > most_bytes)
    throw_damaged_object(origin, cat("its size is given as ", range.length, " bytes"));
  for (bool last_try = false;; last_try = true) {
    // Its pages cost nothing until bytes arrive, whatever size was claimed.
    const Buffer bytes = allocate(range.length, false);
    std::byte* next = bytes.data;
    const auto receive = [&](std::span<const std::byte> part) {
      next = std::ranges::copy(part, next).out;
      if (next >= bytes.data + sizeof object_magic) require_magic(bytes, origin);
    };
    try {
      if (backend.get(call, {key.path(kind), range, receive}).outcome == Got::Outcome::missing) break;
      if (next != bytes.data + bytes.size) throw_damaged_object(origin, "it is cut short");
      return check(kind, bytes, origin);
    } catch (const CorruptError&) {
      if (last_try) throw;
    }
  }
  throw_missing_object(origin);
}

Object Object::fetch(const Call& call, Backend& backend, Kind kind, const Reference& reference) {
  Object object = fetch(call, backend, kind, reference.key, {0, reference.size});
  if (object.sum() != reference.sum)
    throw_damaged_object(object.origin(), "another object has taken its place");
  return object;
}

Reference Object::upload(const Call& call, Backend& backend, Kind kind, Stamp floor) const {
  const Reference reference{Key::fresh(backend, floor), bytes_.size, sum()};
  backend.put(call, reference.key.path(kind), bytes(), nullptr);
  return reference;
}

std::span<const std::byte> Object::table() const {
  return bytes().subspan(sizeof(ObjectHeader));
}

Sha256 Object::sum() const {
  return load_unaligned<ObjectHeader>(bytes_.data).sum;
}

}  // namespace mstore::remote
