#pragma once

#include "object.hpp"

// Built against any NumPy 2, the module runs on 1.23 and later.
#define NPY_NO_DEPRECATED_API NPY_1_23_API_VERSION
#define NPY_TARGET_VERSION NPY_1_23_API_VERSION
#include <numpy/arrayobject.h>

namespace mstore::host {

/// NumPy is imported when it is first needed. Each source file has its own table of its functions.
static inline void need_numpy() {
  if (PyArray_API == nullptr) check(_import_array());
}

}  // namespace mstore::host
