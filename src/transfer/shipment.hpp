#pragma once

#include <memory>
#include <string>
#include <vector>

#include "mstore/store.hpp"

// Moving a model between hosts, by a transport that the caller provides: a small `PackingList`, and parcels
// of chunks. A `Shipment` makes them, and `deliver` puts them into a store.
namespace mstore {

/// For one thread at a time.
class Shipment {
 public:
  /// Hashes the tree, which must stay as it is until `release`. Chunks that `previous` had stay in their
  /// parcels, unless so little of a parcel is left in use that sending the rest again is cheaper.
  Shipment(Value tree, const Shipment* previous);
  /// The model as it was saved, with its attachments.
  Shipment(const Model& model, const Shipment* previous);
  ~Shipment();

  std::string id() const;
  /// The names of all the parcels that the packing list names.
  std::vector<std::string> parcels() const;
  /// The bytes of the packing list, or of a parcel that `previous` did not have.
  Bytes pack(const std::string& part) const;
  /// Lets go of the model's memory. What is left can still be a `previous`.
  void release();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace mstore
