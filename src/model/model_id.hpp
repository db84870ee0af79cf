#pragma once

#include <span>

#include "model/description.hpp"

namespace mstore {

/// Hashes the canonical encoding that `schema/README.md` specifies. `chunks` has every storage's digests.
Digest model_id(const Description& description, std::span<const Digest> chunks);

}  // namespace mstore
