#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "mstore/store.hpp"

// Moving a model between hosts, by a transport that the caller provides: a small manifest, and parcels of
// chunks. A `Shipment` makes them, and a `Delivery` puts them into a store. Each is for one thread at a time.
namespace mstore {

class Shipment {
 public:
  /// Hashes the tree, which must stay as it is until `release`. Chunks that `previous` had stay in their
  /// parcels, unless so little of a parcel is left in use that sending the rest again is cheaper.
  Shipment(Value tree, const Shipment* previous);
  /// The model as it was saved, with its attachments.
  Shipment(const Model& model, const Shipment* previous);
  ~Shipment();

  std::string id() const;
  const std::string& manifest() const;
  /// The names of all the parcels that the manifest needs.
  std::vector<std::string> parcels() const;
  /// The bytes of a parcel that `previous` did not have.
  Bytes pack(const std::string& parcel) const;
  /// Lets go of the model's memory. What is left can still be a `previous`.
  void release();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// One commit in the making, fed by parcels. It takes what it can from the store, hashes every chunk from
/// either source, and needs memory for about two parcels. Destroyed early, it leaves the store as it was.
class Delivery {
 public:
  Delivery(const Store& store, const std::string& name, std::string_view manifest);
  ~Delivery();

  /// Writes as far as it can, and names the parcel that it needs next. Empty once it has committed.
  std::string advance();
  /// Takes the parcel that `advance` named.
  void offer(Bytes parcel);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace mstore
