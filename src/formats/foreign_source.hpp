#pragma once

#include <memory>

#include "formats/io/input.hpp"
#include "model/source.hpp"

namespace mstore {

/// Serves a foreign model in place wherever its bytes are contiguous and aligned, and by copy elsewhere.
/// Unless `mode` is `copy`, the inputs must be mapped.
std::shared_ptr<Source> make_foreign_source(Inputs inputs, Contents contents, const std::string& origin,
                                            Mode mode);

/// As `Model::tree`, except that a tensor that would be copied into memory is deferred, to be read as it is
/// written out.
Value tree_to_write(const Model& model, const std::string& subtree = "");

/// Whether it is foreign, and its `check` would notice a changed value.
bool is_checksummed_foreign(const Source& source);

}  // namespace mstore
