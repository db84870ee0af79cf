#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "net/call.hpp"

namespace mstore::remote {

using net::Call;

struct ByteRange {
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};

struct Get {
  std::string key;
  /// Never empty. Without one, the whole object.
  std::optional<ByteRange> range;
  /// Takes the bytes in order, each once and none from outside the range, however often the request is
  /// repeated. What it throws ends the request, and is passed on.
  std::function<void(std::span<const std::byte>)> receive;
  /// For an object that changes: past every cache, and wholly from one state of it.
  bool fresh = false;
  /// With `fresh`: the tag of the state that the caller has.
  std::string unless_tag;
  /// With `fresh`: an object that is any longer is a `CorruptError`.
  std::uint64_t most_bytes = 0;
};

struct Got {
  enum class Outcome : std::uint8_t {
    received,
    missing,
    /// It still has `unless_tag`.
    unchanged,
    /// It ends before the range does.
    too_short,
  };
  Outcome outcome = Outcome::received;
  /// Names this state of the object. It may be empty where nothing can be written.
  std::string tag;
};

struct Listed {
  std::string key;
  std::uint64_t size = 0;
};

/// Objects under keys such as "root" and "packs/NAME". Each call counts its requests, reports while it waits,
/// and tries again a few times before it throws a `RemoteError` or a `SystemError`. Thread-safe, and of use
/// in a forked child.
class Backend {
 public:
  virtual ~Backend() = default;

  /// As `Remote::location`.
  virtual const std::string& location() const = 0;
  /// The location and the server that it stands for in this process. It holds no secret.
  virtual std::string endpoint() const { return location(); }
  /// The server's clock, as far as its answers have shown it.
  virtual std::chrono::system_clock::time_point now() const { return std::chrono::system_clock::now(); }
  /// Throws `UnsupportedError` for one that can only be read.
  virtual void require_writable() const {}
  /// Makes what `get` has shown durable, where a writer that was killed may have left it otherwise.
  virtual void settle(const Call&) {}

  virtual Got get(const Call& call, const Get& request) = 0;
  /// Durable once it returns. `on_sent` may be empty; it is told of bytes that have gone out, and with a
  /// negative number of those that must go again.
  virtual void put(const Call& call, const std::string& key, std::span<const std::byte> bytes,
                   const std::function<void(std::int64_t)>& on_sent) = 0;
  /// Writes only if the object has `tag`, or with an empty tag only if there is none. Returns the new tag.
  /// Empty if it was refused, as is the repeat of a write that took effect: the caller must read back.
  virtual std::optional<std::string> put_if(const Call& call, const std::string& key,
                                            std::span<const std::byte> bytes, const std::string& tag) = 0;
  /// Calls `visit` for each key in a folder, such as "packs".
  virtual void list(const Call& call, const std::string& folder,
                    const std::function<void(const Listed&)>& visit) = 0;
  /// Those that are not there are no error.
  virtual void remove(const Call& call, std::span<const std::string> keys) = 0;
};

/// By the location's scheme. Throws `ArgumentError` for a malformed one, and touches nothing.
std::shared_ptr<Backend> open_backend(const std::string& location);

}  // namespace mstore::remote
