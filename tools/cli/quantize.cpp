#include "commands.hpp"

namespace mstore::cli {

int run_quantize(const Arguments& /*arguments*/) {
  throw UnsupportedError("this build does not quantise");
}

}  // namespace mstore::cli
