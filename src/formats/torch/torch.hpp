#pragma once

#include "formats/io/input.hpp"

/// What `torch.save` writes: a zip since PyTorch 1.6, and a run of pickles before. Also TorchScript.
namespace mstore::torch {

bool recognise(Stretch bytes);
Contents read(const InputFile& input, Inputs& inputs);

}  // namespace mstore::torch
