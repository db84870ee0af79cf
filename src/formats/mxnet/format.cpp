#include "formats/mxnet/format.hpp"

namespace mstore::mxnet {

std::vector<Format> formats() {
  return {};
}

}  // namespace mstore::mxnet
