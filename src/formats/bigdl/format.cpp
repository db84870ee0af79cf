#include "formats/bigdl/format.hpp"

namespace mstore::bigdl {

std::vector<Format> formats() {
  return {};
}

}  // namespace mstore::bigdl
