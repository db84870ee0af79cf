#include "transform_facade.hpp"

#include "api/plain.hpp"
#include "options.hpp"

namespace mstore::facade {

Tree* compact(const Value& tree) {
  return new Tree{mstore::compact(tree)};
}

Tree* zeros_like(const Value& tree) {
  return new Tree{mstore::zeros_like(tree)};
}

Tree* quantize(const Value& tensor) {
  return new Tree{mstore::quantize(Options::typed<TensorView>(tensor, "tensor", "a tensor"))};
}

Tree* dequantize(const Value& composite) {
  return new Tree{mstore::dequantize(Options::typed<Composite>(composite, "composite", "a Composite"))};
}

ShipmentHandle::ShipmentHandle(const ModelHandle* model, const Value& tree, const ShipmentHandle* previous) {
  const Shipment* earlier = previous != nullptr ? previous->shipment_.get() : nullptr;
  shipment_ = model != nullptr ? std::make_unique<Shipment>(model->model, earlier)
                               : std::make_unique<Shipment>(tree, earlier);
}

std::string ShipmentHandle::id() const {
  return shipment_->id();
}

Value ShipmentHandle::manifest() const {
  return Bytes(shipment_->manifest());
}

Value ShipmentHandle::parcels() const {
  return plain(shipment_->parcels());
}

Value ShipmentHandle::pack(const std::string& parcel) const {
  return shipment_->pack(parcel);
}

void ShipmentHandle::release() {
  shipment_->release();
}

DeliveryHandle::DeliveryHandle(const Path& store, const std::string& name, const Value& manifest)
    : delivery_(std::make_unique<Delivery>(Store(store.bytes), name, manifest.as<Bytes>().view())) {}

Delivery& DeliveryHandle::open() const {
  if (!delivery_) throw ArgumentError("this delivery has been closed");
  return *delivery_;
}

std::string DeliveryHandle::advance() {
  return open().advance();
}

void DeliveryHandle::offer(const Value& parcel) {
  open().offer(parcel.as<Bytes>());
}

void DeliveryHandle::close() {
  delivery_.reset();
}

}  // namespace mstore::facade
