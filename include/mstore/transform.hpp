#pragma once

#include "mstore/value.hpp"

namespace mstore {}  // namespace mstore
