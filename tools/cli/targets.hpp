#pragma once

#include <optional>
#include <string>

#include "base/text.hpp"
#include "commands.hpp"
#include "mstore/remote.hpp"

// What a word on the command line stands for: a path, a ref, a store or a remote.
namespace mstore::cli {

/// One that may not be examined counts, so that opening it reports why.
bool is_path(const std::string& word);

/// These are for advice only, so any failure means no.
std::optional<Version> version_named(const Arguments& arguments, const std::string& word);
bool names_store(const std::string& word);

/// It refuses a store's folder.
Remote remote_at(const std::string& location);

/// Calls `work` with the place that the command is about: the `Remote` of --remote, or else the `Store`.
template <typename Work>
auto in_place(const Arguments& arguments, Work&& work) {
  if (arguments.remote) return work(remote_at(*arguments.remote));
  return work(arguments.store());
}

/// The place's path or location.
std::string place_name(const Arguments& arguments);

/// For the calls that take a missing folder for an empty place, which would hide a mistyped path.
void require_place(const Arguments& arguments);

/// What --expect asks of a store or a remote.
template <typename Place>
Expect expectation(const Arguments& arguments, const Place& place) {
  if (!arguments.expect) return {};
  return *arguments.expect == "absent" ? Expect::absent() : place.resolve(*arguments.expect);
}

/// An existing path wins. It warns if that hides a model in the place.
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

Model open_ref(const Arguments& arguments, const std::string& ref);
Model open_target(const Arguments& arguments, const std::string& target);

/// The destination of `cp`. It refuses to make a new store out of a ref or a remote address.
Store other_store(const Arguments& arguments, const std::string& word);

/// The first argument of `push` or `pull`. It refuses to take a ref for a new folder.
Remote remote_of_transfer(const Arguments& arguments, const std::string& command);

}  // namespace mstore::cli
