#pragma once

#include <unordered_map>

#include "remote/object.hpp"
#include "store/history.hpp"

namespace mstore::remote {

/// What a history says of a model beside its id.
struct ModelRecord {
  Sha256 seal;
  Reference manifest;
};

/// One name's versions and tags in a remote. They obey the rules of a store's.
struct RemoteHistory {
  static RemoteHistory empty(const std::string& name, const std::string& location);
  static RemoteHistory decode(const Object& object, const std::string& name, const std::string& location);
  Object encode();

  /// The same ref for `History`, which knows no seals. Throws `NotFoundError`.
  ParsedRef unsealed(const ParsedRef& ref);

  History versions;
  /// By id; one for each version, and perhaps more.
  std::unordered_map<Digest, ModelRecord> models;
};

}  // namespace mstore::remote
