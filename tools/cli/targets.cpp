#include "targets.hpp"

#include <algorithm>

#include "api/sources.hpp"
#include "mstore/files.hpp"
#include "os/file.hpp"
#include "os/url.hpp"
#include "terminal.hpp"

namespace mstore::cli {
namespace {

/// One that may not be examined counts, so that opening it reports why.
bool is_path(const std::string& word) {
  if (word.empty() || os::is_url(word)) return false;
  std::error_code fault;
  return std::filesystem::exists(std::filesystem::symlink_status(os::absolute(word), fault)) ||
         fault == std::errc::permission_denied;
}

/// For advice only, so any failure means no.
std::optional<Version> version_named(const Arguments& arguments, const std::string& word) {
  try {
    return arguments.store().resolve(word);
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool names_store(const std::string& word) {
  try {
    return is_store(os::absolute(word));
  } catch (const Error&) {
    return false;
  }
}

/// A URL, or ORG/MODEL where there is no such folder as ORG.
bool looks_remote(const std::string& word) {
  if (os::is_url(word)) return true;
  return std::ranges::count(word, '/') == 1 && !word.starts_with('/') && !word.ends_with('/') &&
         !is_path(word.substr(0, word.find('/')));
}

}  // namespace

bool means_path(const Arguments& arguments, const std::string& target) {
  // A tag may start with '/'.
  if (os::is_url(target) && !version_named(arguments, target)) os::refuse_url(target);
  if (!is_path(target)) return false;
  if (const std::optional<Version> hidden = version_named(arguments, target))
    warn(cat("reading the path ", quote(target), "; for the store's model, write ", quote(hidden->ref())));
  return true;
}

Model open_target(const Arguments& arguments, const std::string& target) {
  if (means_path(arguments, target)) return open_file(target);
  return as_ref(target, [&] { return arguments.store().open(target); });
}

Store existing_store(const Arguments& arguments) {
  Store store = arguments.store();
  if (!is_path(store.path()))
    throw NotFoundError(
        cat("there is no store at ", quote(store.path().string()), "; the first import creates one"));
  return store;
}

Store other_store(const Arguments& arguments, const std::string& word) {
  os::refuse_url(word);
  if (!is_path(word) && (word.find(':') < word.find('/') || version_named(arguments, word))) {
    throw ArgumentError(
        cat("cp's last argument is the directory of another store, on this host; to make a new one, write ",
            quote("./" + word), ", and to copy under another name, use derive"));
  }
  return Store(word);
}

std::optional<std::string> likely_mistake(const std::string& command, const Arguments& arguments) {
  const std::string& first = arguments.first;
  const auto is_ref = [&](const std::string& word) { return version_named(arguments, word).has_value(); };
  const bool takes_path = command == "import" || command == "convert";
  const bool takes_ref = command == "export" || command == "tag" || command == "derive";

  if ((takes_path || command == "inspect") && names_store(first))
    return cat("to use that store, write --store ", quote(first));
  if (takes_path && !is_path(first)) {
    if (is_ref(first))
      return cat(quote(first), " is a model in the store; use ", command == "import" ? "derive" : "export");
    if (looks_remote(first))
      return "nothing is downloaded; fetch a hub model first, as with 'hf download ORG/MODEL --local-dir "
             "FOLDER'";
    if (is_path(arguments.second)) return "the file or folder to read comes first";
  }
  if (takes_ref && !is_ref(first)) {
    if (is_ref(arguments.second)) return "the ref comes first";
    if (is_path(first))
      return cat(quote(first), " is a path; ", command == "export" ? "use convert" : "import it first");
  }
  return std::nullopt;
}

}  // namespace mstore::cli
