#pragma once

#include "formats/bigdl/messages.hpp"

namespace mstore::bigdl {

/// Whether some tensor's data is not among `storages`.
bool lacks_data(const Layer& layer, const Storages& storages);

/// Every tensor under its flat name: the path of its layer, then its slot. Fills in the layers' names.
Dict collect_tensors(const InputFile& input, Layer& root, const Storages& storages);

}  // namespace mstore::bigdl
