#pragma once

#include "mstore/value.hpp"

namespace mstore {

/// As `cast`, to a dtype that it accepts, but each new tensor converts only what is read of it.
Value cast_when_read(Value tree, DType dtype);

}  // namespace mstore
