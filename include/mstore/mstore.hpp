#pragma once

// The whole public API.

#include "mstore/cache.hpp"
#include "mstore/checkpointer.hpp"
#include "mstore/dtype.hpp"
#include "mstore/error.hpp"
#include "mstore/files.hpp"
#include "mstore/graph.hpp"
#include "mstore/limits.hpp"
#include "mstore/model.hpp"
#include "mstore/monitor.hpp"
#include "mstore/mxnet.hpp"
#include "mstore/ops.hpp"
#include "mstore/record.hpp"
#include "mstore/remote.hpp"
#include "mstore/reports.hpp"
#include "mstore/store.hpp"
#include "mstore/tensor.hpp"
#include "mstore/transform.hpp"
#include "mstore/value.hpp"
#include "mstore/version.hpp"
#include "mstore/watch.hpp"
