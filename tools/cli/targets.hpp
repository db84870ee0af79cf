#pragma once

#include <optional>
#include <string>

#include "base/text.hpp"
#include "commands.hpp"

// Whether a word on the command line is a path or a ref, and what was meant if it is the wrong one.
namespace mstore::cli {

/// An existing path wins. It warns if that hides a model in the store.
bool means_path(const Arguments& arguments, const std::string& target);

/// Runs `work` on a target that is no path, but may still have been meant as one.
template <typename Work>
auto as_ref(const std::string& target, Work&& work) {
  const auto explain = [&](const Error& error) {
    return NotFoundError(cat("there is no file or folder ", quote(target), ", and ", error.what()));
  };
  try {
    return work();
  } catch (const NotFoundError& error) {
    throw explain(error);
  } catch (const ArgumentError& error) {
    throw explain(error);
  }
}

Model open_target(const Arguments& arguments, const std::string& target);

/// For the calls that take a missing store for an empty one, which would hide a mistyped path.
Store existing_store(const Arguments& arguments);

/// The destination of `cp`. It refuses to make a new store out of a ref or a remote address.
Store other_store(const Arguments& arguments, const std::string& word);

/// For a command that has failed: what its user probably meant.
std::optional<std::string> likely_mistake(const std::string& command, const Arguments& arguments);

}  // namespace mstore::cli
