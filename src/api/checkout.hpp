#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "mstore/store.hpp"
#include "store/directory.hpp"

namespace mstore {

/// `Store::checkout`, for a model that was opened from `store`. `make_room` is given about how many bytes are
/// to be written, if any are to be inside the store.
std::string check_out(const Model& model, const StoreDirectory& store, const CheckoutOptions& options,
                      const std::function<void(std::uint64_t)>& make_room = nullptr);

/// Refuses what `check_out` would, before a model is fetched for it.
void check_options(const CheckoutOptions& options);

}  // namespace mstore
