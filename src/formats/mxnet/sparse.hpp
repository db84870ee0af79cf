#pragma once

#include <cstdint>
#include <vector>

#include "mstore/value.hpp"

namespace mstore::mxnet {

enum class StorageType : std::uint8_t { dense, row_sparse, csr };

bool is_sparse(const Value& value);

/// A sparse array as a record lays it out.
struct Sparse {
  StorageType type;
  Dims shape;
  TensorView values;
  /// Row numbers; or, for csr, the row starts and then the column numbers.
  std::vector<TensorView> indexes;

  /// Throws `ArgumentError` if a part or the shape is missing.
  static Sparse from(const Composite& composite);
  Composite composite() const;
  /// Throws `ArgumentError` unless the parts agree and every index is in range. MXNet does not check.
  void check() const;
};

}  // namespace mstore::mxnet
