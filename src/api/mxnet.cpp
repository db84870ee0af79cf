#include "mstore/mxnet.hpp"

#include "api/sources.hpp"
#include "formats/mxnet/checkpoint.hpp"

namespace mstore {

mxnet::ExportedPaths mxnet::export_model(const Model& model, const std::string& prefix,
                                         const ExportOptions& options) {
  // MXNet's files have no hashes, so damage that got into them could never be found.
  if (ModelAccess::source(model)->digests()) require_sound(model);
  return write_checkpoint(model, prefix, options);
}

}  // namespace mstore
