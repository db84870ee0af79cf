#pragma once

#include <string>
#include <variant>

#include "commands.hpp"

namespace mstore::cli {

struct Invocation {
  std::string command;
  Run run = nullptr;
  Arguments arguments;
};

/// What to run; or else the exit status, once the help or a complaint has been printed.
std::variant<Invocation, int> parse_command_line(int argc, char** argv);

}  // namespace mstore::cli
