#pragma once

// What ModelBroadcast needs. Spark has no Perl, so only Python wraps this.

#ifdef SWIG
%newobject open_cached;
#else
#include "facade.hpp"
#include "transfer/delivery.hpp"
#include "transfer/shipment.hpp"
#endif

namespace mstore {
namespace facade {

class ShipmentHandle {
 public:
  /// Ships `model`, or `tree` if that is null. `previous` may be null.
  ShipmentHandle(const ModelHandle* model, const Value& tree, const ShipmentHandle* previous);

  std::string id() const;
  Value parcels() const;
  Value pack(const std::string& part) const;
  /// Commits it to a store on this host.
  void deliver(const Path& store, const std::string& name) const;
  void release();

 private:
  std::unique_ptr<Shipment> shipment_;
};

/// As `HostCache::open`. An empty `directory` means the default.
ModelHandle* open_cached(const Path& directory, const Value& most_bytes, const std::string& id,
                         const Supply& supply);
/// As `HostCache::folder_for`.
Value cache_folder_for(const Path& directory, const Path& location);

}  // namespace facade
}  // namespace mstore
