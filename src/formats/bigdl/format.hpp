#pragma once

#include "formats/io/input.hpp"

/// What BigDL's `saveModule` writes, as one file or two.
namespace mstore::bigdl {

bool recognise(Stretch bytes);
/// Either of two files gives the whole.
Contents read(const InputFile& input, Inputs& inputs);

}  // namespace mstore::bigdl
