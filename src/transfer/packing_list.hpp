#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "model/catalog.hpp"

namespace mstore {

/// What a shipment holds: a catalog, and where each chunk is among the parcels, which are chunks end to end.
struct PackingList {
  /// Its name among the parcels' names.
  static constexpr std::string_view part = "manifest";

  struct Place {
    std::uint64_t position = 0;
    std::uint32_t parcel = 0;
  };

  /// Throws `CorruptError` if it was damaged on the way.
  static PackingList decode(std::string_view bytes);
  std::string encode() const;

  Catalog catalog;
  std::vector<Digest> parcels;
  /// One for each chunk; that of a chunk of zeros means nothing.
  std::vector<Place> places;
};

}  // namespace mstore
