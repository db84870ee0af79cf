#include "hints.hpp"

#include <algorithm>
#include <map>

#include "base/text.hpp"
#include "os/url.hpp"
#include "targets.hpp"

namespace mstore::cli {
namespace {

using Hint = std::optional<std::string>;

bool on_hub(const std::string& word) {
  return word.starts_with("hf:/");
}

/// An address that `Remote` takes, or a folder that has been pushed to.
bool names_remote(const std::string& word) {
  if (os::is_url(word)) return word.starts_with("s3:") || word.starts_with("http");
  return !word.empty() && is_path(word + "/root") && is_path(word + "/histories");
}

/// ORG/MODEL, where there is no such folder as ORG.
bool reads_as_hub_model(const std::string& word) {
  return std::ranges::count(word, '/') == 1 && !word.starts_with('/') && !word.ends_with('/') &&
         !is_path(word.substr(0, word.find('/')));
}

/// A remote or a hub model where neither belongs.
Hint misplaced_address(const std::string& command, const Arguments& arguments) {
  const std::string& first = arguments.target ? *arguments.target : arguments.first;
  const bool transfers = command == "push" || command == "pull";
  if (!arguments.remote && arguments.store_path && names_remote(*arguments.store_path)) {
    return transfers ? "--store names the store on this host, and the remote is the first argument"
                     : "for a remote, write --remote in place of --store, or pull from it into a store";
  }
  if (on_hub(first) && command != "import") return "for a hub model, run 'mstore import hf://ORG/MODEL NAME'";
  if (transfers) return std::nullopt;
  if (command == "import" && first.starts_with("https://huggingface.co/"))
    return "for a hub model, write hf://ORG/MODEL";
  if (names_remote(first)) {
    return command == "import" || command == "convert" || command == "derive"
               ? "to fetch a model from a remote, use pull"
               : cat("for a model in a remote, write 'mstore --remote REMOTE ", command, "' and its ref");
  }
  if ((command == "cp" && names_remote(arguments.many.back())) ||
      (command == "export" && names_remote(arguments.second)))
    return "to send a model to a remote, use push";
  return std::nullopt;
}

}  // namespace

std::string unknown_command(const std::string& word, const std::vector<std::string>& commands) {
  // What other tools call them.
  const std::map<std::string, std::string> habits = {{"add", "import"},
                                                     {"clone", "pull"},
                                                     {"copy", "cp"},
                                                     {"delete", "rm"},
                                                     {"download", "pull"},
                                                     {"fetch", "pull"},
                                                     {"follow", "pull --follow"},
                                                     {"help", "--help"},
                                                     {"history", "log"},
                                                     {"info", "inspect"},
                                                     {"list", "ls"},
                                                     {"publish", "push"},
                                                     {"remote", "--remote"},
                                                     {"remove", "rm"},
                                                     {"revert", "rollback"},
                                                     {"show", "inspect"},
                                                     {"upload", "push"},
                                                     {"version", "--version"},
                                                     {"watch", "pull --follow"}};
  const auto habit = habits.find(word);
  return cat(
      "there is no command ", quote(word),
      habit != habits.end() ? cat("; did you mean ", quote(habit->second), "?") : suggestion(word, commands));
}

std::string surplus_arguments(const std::vector<std::string>& words, const Arguments& arguments,
                              bool takes_remote) {
  const bool has_remote =
      std::ranges::any_of(words, names_remote) || names_remote(arguments.target.value_or(arguments.first));
  return cat("too many arguments: ", quote_some(words),
             takes_remote && has_remote ? "; a remote goes after --remote" : "");
}

std::string remote_refusal(const std::string& command) {
  if (command == "push" || command == "pull")
    return cat(command, " takes the remote as its first argument, with no --remote");
  const char* way_out = command == "cp"        ? "use push or pull"
                        : command == "convert" ? "use export"
                        : command == "tree"    ? "use du, or pull into a store"
                        : command == "import"  ? "import into a store, then push"
                                               : "pull the base, derive from it, then push";
  return cat(command, " does not work on a remote; ", way_out);
}

Hint likely_mistake(const std::string& command, const Arguments& arguments) {
  if (Hint hint = misplaced_address(command, arguments)) return hint;
  const std::string& first = arguments.first;
  const auto is_ref = [&](const std::string& word) { return version_named(arguments, word).has_value(); };
  const bool takes_path = command == "import" || command == "convert";
  const bool takes_ref = command == "export" || command == "tag" || command == "derive" ||
                         command == "promote" || command == "cat" || command == "seal" ||
                         command == "checkout";

  if ((takes_path || command == "inspect") && names_store(first))
    return cat("to use that store, write --store ", quote(first));
  if (takes_path && !is_path(first) && !os::is_url(first)) {
    if (is_ref(first))
      return cat(quote(first), " is a model in the store; use ", command == "import" ? "derive" : "export");
    if (on_hub(arguments.second)) return "the hub model comes first";
    if (reads_as_hub_model(first))
      return cat("for a hub model, ", command == "import" ? "write " : "import ", quote("hf://" + first));
    if (is_path(arguments.second)) return "the file or folder to read comes first";
  }
  if (takes_ref && !is_ref(first)) {
    if (is_ref(arguments.second)) return "the ref comes first";
    if (is_path(first))
      return cat(quote(first), " is a path; ", command == "export" ? "use convert" : "import it first");
  }
  if (command == "push") {
    for (const std::string& ref : arguments.many) {
      if (is_ref(ref)) continue;
      if (names_remote(ref)) return "the remote comes first";
      if (is_path(ref)) return cat(quote(ref), " is a path; import it first");
    }
  }
  return std::nullopt;
}

Hint after_full_disk(const std::string& command) {
  if (command != "pull" && command != "push") return std::nullopt;
  return cat("make room and run it again, to go on from here; or give up what has arrived, with ",
             command == "pull" ? "'mstore gc'" : "'mstore --remote REMOTE gc --grace 0'");
}

}  // namespace mstore::cli
