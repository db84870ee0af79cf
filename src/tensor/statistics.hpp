#pragma once

#include "mstore/reports.hpp"

namespace mstore {

TensorStats compute_stats(const TensorView& tensor);

/// For tensors of one shape, both real or both complex. The name is left empty.
ChangeSize measure_change(const TensorView& before, const TensorView& after);

}  // namespace mstore
