#pragma once

#include <flatbuffers/flatbuffers.h>

#include <cstdint>
#include <optional>
#include <string>

#include "base/digest.hpp"
#include "base/sha256.hpp"
#include "mstore/error.hpp"
#include "mstore/tensor.hpp"
#include "remote/backend.hpp"

// The names of a remote's objects, and the header of those that hold tables. See schema/remote.md.
namespace mstore::remote {

/// The latest version of the format that this release knows.
inline constexpr std::uint32_t format_version = 1;

enum class Kind : std::uint8_t { root, history, manifest, index, pack, probe };

/// As "packs".
const char* folder_of(Kind kind);

/// Microseconds since 1970, by the server's clock.
using Stamp = std::uint64_t;
Stamp stamp_now(const Backend& backend);

/// Never used twice, so that a late delete can hit nothing that is needed.
struct Key {
  Digest random;
  Stamp stamp = 0;

  /// For an object that is about to be uploaded, under a root with this floor.
  static Key fresh(const Backend& backend, Stamp floor);
  /// Takes what `name` gives.
  static std::optional<Key> parse(std::string_view name);
  std::string name() const;
  std::string path(Kind kind) const;

  auto operator<=>(const Key&) const = default;
};

struct Reference {
  Key key;
  std::uint64_t size = 0;
  Sha256 sum;

  bool operator==(const Reference&) const = default;
};

/// What gc may have deleted since the root was read. If the root has not changed, it is damage.
class MissingObject : public CorruptError {
 public:
  using CorruptError::CorruptError;
};

/// The object's full name, for messages.
std::string origin_of(const Backend& backend, const std::string& path);
[[noreturn]] void throw_damaged_object(const std::string& origin, const std::string& cause);
[[noreturn]] void throw_missing_object(const std::string& origin);

/// A header and a FlatBuffer, in aligned memory that copies share.
class Object {
 public:
  static constexpr std::uint64_t most_bytes = 1 << 30;

  static Object wrap(Kind kind, const flatbuffers::FlatBufferBuilder& table);
  /// Throws `CorruptError`, or `UnsupportedError` for a later format.
  static Object check(Kind kind, Buffer bytes, std::string origin);
  /// Reads `range` of an object once more if it arrives damaged. Throws `MissingObject` too.
  static Object fetch(const Call& call, Backend& backend, Kind kind, const Key& key, const ByteRange& range);
  static Object fetch(const Call& call, Backend& backend, Kind kind, const Reference& reference);

  /// Under a fresh key.
  Reference upload(const Call& call, Backend& backend, Kind kind, Stamp floor) const;

  std::span<const std::byte> bytes() const { return {bytes_.data, bytes_.size}; }
  std::span<const std::byte> table() const;
  Sha256 sum() const;
  const std::string& origin() const { return origin_; }

 private:
  Object(Buffer bytes, std::string origin) : bytes_(std::move(bytes)), origin_(std::move(origin)) {}

  Buffer bytes_;
  std::string origin_;
};

}  // namespace mstore::remote

template <>
struct std::hash<mstore::remote::Key> {
  std::size_t operator()(const mstore::remote::Key& key) const noexcept {
    return std::hash<std::string_view>()({reinterpret_cast<const char*>(&key), sizeof key});
  }
};
