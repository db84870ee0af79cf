#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "mstore/model.hpp"
#include "os/context.hpp"

// Models on the Hugging Face hub.
namespace mstore::hub {

/// Whether it starts as "hf://" does, or as "hf:/", which is what a path library makes of that.
bool is_address(std::string_view source);

struct Snapshot {
  /// Laid out as the repository is, with only the chosen files.
  std::string folder;
  /// For reading the folder, so that a tie goes as it did when the files were chosen.
  Globs select;
  /// The repository and the commit.
  Dict metadata;
};

/// Downloads one set of weights and its companion files, checks them, and lends them to `use`.
///
/// `workspace` is called once the repository is known to exist, and gives a directory that nobody sweeps
/// during the call. Unless `use` returns, the downloads stay there as plain files, for the next call.
void with_snapshot(const Context& context, const std::string& address, const Globs& select,
                   const ImportOptions& options, const std::function<std::string()>& workspace,
                   const std::function<void(const Snapshot&)>& use);

}  // namespace mstore::hub
