#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/sha256.hpp"
#include "remote/backend.hpp"

namespace mstore::remote::s3 {

/// The pages of one listing, from a server that is not trusted to end it.
class Listing {
 public:
  explicit Listing(std::string prefix) : prefix_(std::move(prefix)) {}

  /// The next page's objects, by their whole keys. Empty, with nothing changed, if the page is malformed.
  /// Throws a `RemoteError` whose message is only the cause if the listing goes astray.
  std::optional<std::vector<Listed>> read(std::string_view page);
  /// For the next page. Empty at the start, and after the last.
  const std::string& token() const { return token_; }

 private:
  std::string prefix_;
  std::string token_;
  std::string greatest_key_;
  std::set<Sha256> tokens_;
  std::uint64_t keys_ = 0;
  unsigned empty_pages_ = 0;
};

}  // namespace mstore::remote::s3
