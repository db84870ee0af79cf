#pragma once

#include <span>

#include "base/sha256.hpp"
#include "model/description.hpp"

namespace mstore {

/// Hashes the canonical encoding that `schema/README.md` specifies. `chunks` has every storage's digests.
Digest model_id(const Description& description, std::span<const Digest> chunks);

/// As an id, but no two models can be made to share one. `hashes` has every chunk's SHA-256.
Sha256 model_seal(const Description& description, std::span<const Digest> chunks,
                  std::span<const Sha256> hashes);

}  // namespace mstore
