#pragma once

#include <optional>
#include <string>
#include <vector>

#include "commands.hpp"

// What a user who got something wrong probably meant.
namespace mstore::cli {

/// These say what is wrong with a command line.
std::string unknown_command(const std::string& word, const std::vector<std::string>& commands);
std::string surplus_arguments(const std::vector<std::string>& words, const Arguments& arguments,
                              bool takes_remote);
/// For --remote beside a command that cannot use it.
std::string remote_refusal(const std::string& command);

/// For a command that has failed.
std::optional<std::string> likely_mistake(const std::string& command, const Arguments& arguments);
/// For one that has found the disk full: what it leaves there, if anything.
std::optional<std::string> after_full_disk(const std::string& command);

}  // namespace mstore::cli
