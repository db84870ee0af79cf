#pragma once

#include <functional>
#include <string>

#include "mstore/store.hpp"

namespace mstore {

/// Gives what `Shipment::pack` gave for a part.
using Supply = std::function<Bytes(const std::string& part)>;

/// Commits a shipment, asking only for the parcels with chunks that the store lacks or holds damaged. It
/// hashes every chunk from either source, holds one parcel at a time, and refuses a model that is not `id`.
void deliver(const Store& store, const std::string& name, const std::string& id, const Supply& supply);

}  // namespace mstore
