#include "targets.hpp"

#include "api/sources.hpp"
#include "mstore/files.hpp"
#include "os/file.hpp"
#include "os/url.hpp"
#include "terminal.hpp"

namespace mstore::cli {
namespace {

/// Also scp's HOST:PATH, which is no folder either.
bool reads_as_ref(const Arguments& arguments, const std::string& word) {
  return !is_path(word) && (word.find(':') < word.find('/') || version_named(arguments, word));
}

}  // namespace

bool is_path(const std::string& word) {
  if (word.empty() || os::is_url(word)) return false;
  std::error_code fault;
  return std::filesystem::exists(std::filesystem::symlink_status(os::absolute(word), fault)) ||
         fault == std::errc::permission_denied;
}

std::optional<Version> version_named(const Arguments& arguments, const std::string& word) {
  try {
    return in_place(arguments, [&](const auto& place) { return place.resolve(word); });
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool names_store(const std::string& word) {
  try {
    return is_path(word) && is_store(os::absolute(word));
  } catch (const Error&) {
    return false;
  }
}

Remote remote_at(const std::string& location) {
  if (names_store(location)) {
    throw ArgumentError(cat(quote(location), " is a store, not a remote; name it with --store, ",
                            "and copy between two stores with cp"));
  }
  return {location};
}

std::string place_name(const Arguments& arguments) {
  return arguments.remote ? remote_at(*arguments.remote).location() : arguments.store().path().string();
}

void require_place(const Arguments& arguments) {
  const std::string place = place_name(arguments);
  if (os::is_url(place) || is_path(place)) return;
  throw NotFoundError(cat("there is no ", arguments.remote ? "remote" : "store", " at ", quote(place),
                          "; the first ", arguments.remote ? "push" : "import", " creates one"));
}

bool means_path(const Arguments& arguments, const std::string& target) {
  // A tag may start with '/'.
  if (os::is_url(target) && !version_named(arguments, target)) os::refuse_url(target);
  if (!is_path(target)) return false;
  if (const std::optional<Version> hidden = version_named(arguments, target)) {
    warn(cat("reading the path ", quote(target), "; for the ", arguments.remote ? "remote" : "store",
             "'s model, write ", quote(hidden->ref())));
  }
  return true;
}

Model open_ref(const Arguments& arguments, const std::string& ref) {
  return in_place(arguments, [&](const auto& place) { return place.open(ref); });
}

Model open_target(const Arguments& arguments, const std::string& target) {
  if (means_path(arguments, target)) return open_file(target);
  if (arguments.remote) return open_ref(arguments, target);
  return as_ref(target, [&] { return open_ref(arguments, target); });
}

Store other_store(const Arguments& arguments, const std::string& word) {
  os::refuse_url(word);
  if (reads_as_ref(arguments, word)) {
    throw ArgumentError(
        cat("cp's last argument is the directory of another store, on this host; to make a new one, write ",
            quote("./" + word), ", and to copy under another name, use derive"));
  }
  return Store(word);
}

Remote remote_of_transfer(const Arguments& arguments, const std::string& command) {
  const std::string& word = arguments.first;
  if (os::is_url(word) || is_path(word)) return remote_at(word);
  const std::string& last = arguments.many.back();
  const bool swapped =
      os::is_url(last) ? !version_named(arguments, last) : command == "pull" && is_path(last);
  if (swapped || reads_as_ref(arguments, word)) {
    const bool may_be_new = !swapped && command == "push";
    throw ArgumentError(
        cat("the remote comes first, as in 'mstore ", command, " REMOTE REF', and ", quote(word),
            " is neither a folder nor an address such as s3://BUCKET/PREFIX",
            may_be_new ? cat("; to make a new folder of that name, write ", quote("./" + word)) : ""));
  }
  return remote_at(word);
}

}  // namespace mstore::cli
