#pragma once

#include "mstore/value.hpp"

namespace mstore {

/// As `cast`, to a dtype that it accepts, but the new tensors are deferred: they convert what is read of them.
Value cast_when_read(Value tree, DType dtype);

}  // namespace mstore
