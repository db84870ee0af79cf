#pragma once

#include <string>

#include "hub/address.hpp"
#include "hub/listing.hpp"
#include "hub/settings.hpp"

namespace mstore::hub {

/// What huggingface_hub has downloaded of one repository. It is never written.
class LocalCache {
 public:
  LocalCache(const Settings& settings, Address address);

  /// The files that it has of the revision. Throws `NotFoundError` if there are none.
  Listing list() const;
  /// Where it keeps a file, if it has that. Empty if there is no cache.
  std::string path_of(const Listing& listing, const std::string& file) const;

 private:
  Address address_;
  std::string root_;
};

}  // namespace mstore::hub
