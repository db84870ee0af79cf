#pragma once

#include <string>

#include "formats/io/input.hpp"
#include "formats/torch/rebuild.hpp"

namespace mstore::torch {

/// Reads the zip archives of one model, which share their limits and their warnings.
class Saves {
 public:
  /// `bytes` are a part of `input`.
  Value read(const InputFile& input, Stretch bytes, Inputs& inputs);
  /// Warns of where `tree` falls short of them.
  Contents contents(std::string format, Value tree, const std::string& origin) const;

 private:
  Shortfall shortfall_;
  bool checksummed_ = true;
};

}  // namespace mstore::torch
