#pragma once

#include <sys/mman.h>

#include <atomic>
#include <new>

#include "api/remote_access.hpp"
#include "support/support.hpp"

namespace mstore::test {

/// Shared with forked children.
struct Traffic {
  std::atomic<std::uint64_t> requests;
  std::atomic<std::uint64_t> pack_bytes;
};

/// A folder, whose reads are counted and can be made to fail.
class MeteredBackend final : public remote::Backend {
 public:
  explicit MeteredBackend(const fs::path& folder) : inner_(remote::open_backend(folder)) {}
  ~MeteredBackend() override { ::munmap(&traffic, sizeof traffic); }

  Traffic& traffic = *new (
      ::mmap(nullptr, sizeof(Traffic), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Traffic();
  /// Reads of the keys that start with this fail.
  std::optional<std::string> down;
  std::function<void(const std::string& key)> before_read;

  const std::string& location() const override { return inner_->location(); }
  remote::Got get(const net::Call& call, const remote::Get& request) override {
    ++traffic.requests;
    if (before_read) before_read(request.key);
    if (down && request.key.starts_with(*down)) throw RemoteError("the line is down", 503);
    if (request.key.starts_with("packs/") && request.range) traffic.pack_bytes += request.range->length;
    return inner_->get(call, request);
  }
  void put(const net::Call&, const std::string&, std::span<const std::byte>,
           const std::function<void(std::int64_t)>&) override {
    refuse();
  }
  std::optional<std::string> put_if(const net::Call&, const std::string&, std::span<const std::byte>,
                                    const std::string&) override {
    refuse();
  }
  void list(const net::Call&, const std::string&,
            const std::function<void(const remote::Listed&)>&) override {
    refuse();
  }
  void remove(const net::Call&, std::span<const std::string>) override { refuse(); }

 private:
  [[noreturn]] static void refuse() { throw std::logic_error("a reader may only get"); }

  std::shared_ptr<remote::Backend> inner_;
};

/// `store` publishes to `origin`, which a host reads as `served`.
class Served : public Scratch {
 protected:
  const Remote origin{directory / "remote"};
  const std::shared_ptr<MeteredBackend> line = std::make_shared<MeteredBackend>(directory / "remote");
  const Remote served = RemoteAccess::make(line);
  const fs::path host = directory / "host";

  /// Of tensors of 1,000 bytes, and tagged "live".
  Version publish(const std::string& name, const std::vector<std::uint64_t>& seeds,
                  std::int64_t size = 1000) const {
    store.save(name, model_of(seeds, size), {}, {.tags = {"live"}});
    return store.push(origin, {name + ":live"}, {.compress = false}).versions.at(0);
  }
  std::uint64_t requests_of(const std::function<void()>& work) const {
    line->traffic.requests = 0;
    work();
    return line->traffic.requests;
  }
};

}  // namespace mstore::test
