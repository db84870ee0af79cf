#include "spark_facade.hpp"

#include "api/plain.hpp"
#include "options.hpp"
#include "transfer/host_cache.hpp"

namespace mstore::facade {

ShipmentHandle::ShipmentHandle(const ModelHandle* model, const Value& tree, const ShipmentHandle* previous) {
  const Shipment* earlier = previous != nullptr ? previous->shipment_.get() : nullptr;
  shipment_ = model != nullptr ? std::make_unique<Shipment>(model->model, earlier)
                               : std::make_unique<Shipment>(tree, earlier);
}

std::string ShipmentHandle::id() const {
  return shipment_->id();
}

Value ShipmentHandle::parcels() const {
  return plain(shipment_->parcels());
}

Value ShipmentHandle::pack(const std::string& part) const {
  return shipment_->pack(part);
}

void ShipmentHandle::deliver(const Path& store, const std::string& name) const {
  mstore::deliver(Store(store.bytes), name, id(),
                  [&](const std::string& part) { return shipment_->pack(part); });
}

void ShipmentHandle::release() {
  shipment_->release();
}

ModelHandle* open_cached(const Path& directory, const Value& most_bytes, const std::string& id,
                         const Supply& supply) {
  const std::int64_t cap = Options::typed<std::int64_t>(most_bytes, "cache_bytes", "a whole number");
  const HostCache cache(directory.bytes, static_cast<std::uint64_t>(cap));
  return new ModelHandle(cache.open(id, supply), cache.path(), {Mode::private_});
}

Value cache_folder_for(const Path& directory, const Path& location) {
  return Bytes(HostCache(directory.bytes, 0).folder_for(location.bytes));
}

}  // namespace mstore::facade
