#pragma once

#ifndef SWIG
#include "facade.hpp"
#include "shipment/shipment.hpp"
#endif

#ifdef SWIG
// clang-format off
%newobject compact;
%newobject zeros_like;
%newobject quantize;
%newobject dequantize;
// clang-format on
#endif

namespace mstore {
namespace facade {

Tree* compact(const Value& tree);
Tree* zeros_like(const Value& tree);
Tree* quantize(const Value& tensor);
Tree* dequantize(const Value& composite);

// These serve ModelBroadcast, which Perl does not have.
#ifndef SWIGPERL
class ShipmentHandle {
 public:
  /// Ships `model`, or `tree` if that is null. `previous` may be null.
  ShipmentHandle(const ModelHandle* model, const Value& tree, const ShipmentHandle* previous);

  std::string id() const;
  Value manifest() const;
  Value parcels() const;
  Value pack(const std::string& parcel) const;
  void release();

 private:
  std::unique_ptr<Shipment> shipment_;
};

class DeliveryHandle {
 public:
  DeliveryHandle(const Path& store, const std::string& name, const Value& manifest);

  std::string advance();
  void offer(const Value& parcel);
  /// Releases the store's lock now, whoever still refers to this.
  void close();

 private:
  Delivery& open() const;

  std::unique_ptr<Delivery> delivery_;
};
#endif

}  // namespace facade
}  // namespace mstore
