#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "net/call.hpp"

namespace mstore::remote::s3 {

/// Splits at spaces, with a shell's quotes and backslashes and none of its expansions. Empty if a quote is
/// left open.
std::optional<std::vector<std::string>> split_command(std::string_view command);

/// What a program prints. It keeps this process's input and error output, so that it can ask for a code.
/// Throws a `RemoteError` whose message is only the cause, such as "it exited with status 1".
std::string output_of(const net::Call& call, std::vector<std::string> arguments);

}  // namespace mstore::remote::s3
