#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "api/remote_access.hpp"
#include "support/support.hpp"

namespace mstore::test {

struct Request {
  /// "get", "put", "put_if", "list" or "remove".
  std::string verb;
  /// For a removal, the first.
  std::string key;

  bool is(std::string_view what, std::string_view prefix) const {
    return verb == what && key.starts_with(prefix);
  }
};

enum class Fault : std::uint8_t {
  none,
  /// The request fails, and has no effect.
  error,
  /// Half of what is read arrives, and then it fails.
  cut_body,
  /// What is read has a bit flipped.
  wrong_body,
  /// The request takes effect, and fails.
  lost_answer,
  /// A conditional write takes effect, and is refused, as when libcurl sends it twice.
  echo,
  /// No answer comes until the call is stopped, which its monitor then does.
  stall,
};

/// Stands between a `Remote` and a real back end.
class Meddler final : public remote::Backend {
 public:
  explicit Meddler(const std::string& location) : inner_(remote::open_backend(location)) {}

  /// Asked before each request, on any thread, one at a time. It may use another `Remote` meanwhile.
  std::function<Fault(const Request&)> decide;
  /// Has `action` run once, just before the first such request.
  void before(const std::string& verb, const std::string& prefix, std::function<void()> action);
  std::atomic<std::uint64_t> bytes_read = 0;
  std::atomic<std::uint64_t> bytes_written = 0;
  std::atomic<bool> is_stalled = false;
  /// Added to the server's clock.
  std::chrono::hours skew{0};

  const std::string& location() const override { return inner_->location(); }
  std::string endpoint() const override { return inner_->endpoint(); }
  std::chrono::system_clock::time_point now() const override { return inner_->now() + skew; }
  void settle(const net::Call& call) override { inner_->settle(call); }
  remote::Got get(const net::Call& call, const remote::Get& request) override;
  void put(const net::Call& call, const std::string& key, std::span<const std::byte> bytes,
           const std::function<void(std::int64_t)>& on_sent) override;
  std::optional<std::string> put_if(const net::Call& call, const std::string& key,
                                    std::span<const std::byte> bytes, const std::string& tag) override;
  void list(const net::Call& call, const std::string& folder,
            const std::function<void(const remote::Listed&)>& visit) override;
  void remove(const net::Call& call, std::span<const std::string> keys) override;

 private:
  Fault begin(const net::Call& call, const Request& request);

  const std::shared_ptr<remote::Backend> inner_;
  std::mutex mutex_;
};

/// A store, a folder remote, and a second way to that remote through a `Meddler`.
class WithRemote : public Scratch {
 protected:
  const fs::path folder = directory / "remote";
  const Remote bucket{folder};
  const std::shared_ptr<Meddler> meddler = std::make_shared<Meddler>(folder);
  const Remote meddled = RemoteAccess::make(meddler);

  /// One that does not exist yet.
  Store new_store() { return Store(directory / cat("host-", ++stores_)); }
  /// Saves in `store`, and pushes.
  TransferReport publish(const std::string& name, const Value& tree, const PushOptions& options = {}) const;
  /// Through a new store.
  Value pulled(const Ref& ref);
  GcReport collect() const { return bucket.gc({.grace = std::chrono::seconds(0)}); }
  std::vector<fs::path> objects(const std::string& kind) const { return files_in(folder / kind); }

 private:
  int stores_ = 0;
};

/// Bytes that do not compress, and that depend on the seed alone.
TensorView dense_noise(std::uint64_t seed, std::int64_t size);
/// bfloat16 weights like a trained model's.
TensorView weights(std::uint64_t seed, std::int64_t count);
/// A copy in which one element in `period` has moved by its last bit, or by up to `reach` of those.
TensorView stepped(const TensorView& tensor, std::uint64_t seed, std::uint64_t period = 200,
                   unsigned reach = 1);
/// Two tensors with one XXH3-128.
TensorView look_alike(bool second);
std::uint64_t bytes_under(const fs::path& folder);
std::vector<std::uint64_t> numbers_of(const std::vector<Version>& versions);

}  // namespace mstore::test
