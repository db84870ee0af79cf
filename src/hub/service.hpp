#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "base/fork.hpp"
#include "hub/address.hpp"
#include "hub/listing.hpp"
#include "hub/settings.hpp"
#include "net/http.hpp"
#include "net/retry.hpp"
#include "net/url.hpp"

namespace mstore::hub {

/// The hub's HTTP interface, for one repository. Thread-safe.
class Service {
 public:
  Service(Settings settings, Address address);

  Listing list(const net::Call& call) const;

  struct Range {
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
  };
  using Receiver = std::function<void(std::uint64_t offset, std::span<const std::byte> bytes)>;
  /// The server sends only whole files.
  struct RangesIgnored : std::exception {};
  /// Gives every byte of the range once, in order, over as many connections as that takes. Throws
  /// `RangesIgnored` only for a range that ends before the file does.
  void read(const net::Call& call, const Listing& listing, const std::string& path, Range range,
            const Receiver& receiver) const;

 private:
  net::Url url_of(const std::string& path) const;
  net::Response follow(const net::Call& call, net::Url& url, const net::Request& plain) const;
  net::Response ask(const net::Call& call, net::Url& url) const;
  net::Response ask_for_range(const net::Call& call, net::Url& url, std::uint64_t size, Range& left,
                              const Receiver& receiver) const;
  Listing list_files(const net::Call& call, const std::string& commit) const;
  void add_page(Listing& listing, const std::string& page) const;
  /// For an answer that is no success. It returns once the request may be made again.
  void wait_or_fail(const net::Call& call, net::Retry& retry, const net::Url& url,
                    const net::Response& response) const;
  [[noreturn]] void refuse_answer(const std::string& cause) const;
  [[noreturn]] void fail(const net::Url& url, const net::Response& response) const;

  const Settings settings_;
  const Address address_;
  const net::Url endpoint_;
  const net::Client client_;
  /// Where each file turned out to be, since the hub rations the requests that ask.
  mutable Guarded<std::map<std::string, net::Url>> places_;
  mutable std::atomic<bool> told_of_limit_ = false;
};

}  // namespace mstore::hub
