#pragma once

#include <memory>
#include <optional>

#include "arena/stored_model.hpp"
#include "store/history.hpp"

// Reading a store. Nothing here takes a lock, so everything here expects gc to move files meanwhile.
namespace mstore {

/// Empty if there is no such file.
std::optional<Manifest> read_manifest(const StoreDirectory& store, const Digest& id);
void write_manifest(const StoreDirectory& store, const Catalog& catalog, const Placement& placement);
[[noreturn]] void throw_missing_manifest(const StoreDirectory& store, const Digest& id);

/// Where the model `other` has the chunks that it has in common with these, number for number; elsewhere, and
/// if it cannot be read, a zero `Location`. Following it keeps the runs that the budget has joined in it.
Placement places_in(const StoreDirectory& store, const std::optional<Digest>& other,
                    std::span<const ChunkShape> shapes, std::span<const Digest> digests);

/// Null if the manifest is gone. A segment that is missing or damaged comes with its `problem`.
std::shared_ptr<const StoredModel> open_by_id(const StoreDirectory& store, const Digest& id, bool may_map,
                                              const std::string& title = "");

struct Snapshot {
  Version version;
  std::shared_ptr<const StoredModel> model;
};

/// Throws unless every segment is there.
Snapshot open_snapshot(const StoreDirectory& store, const std::string& ref, bool may_map);

}  // namespace mstore
