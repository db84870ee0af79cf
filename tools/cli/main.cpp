#include <cerrno>
#include <csignal>

#include "command_line.hpp"
#include "console.hpp"
#include "hints.hpp"
#include "terminal.hpp"

namespace mstore::cli {
namespace {

bool disk_is_full(const Error& error) {
  const auto* failure = dynamic_cast<const SystemError*>(&error);
  return failure != nullptr && (failure->code() == ENOSPC || failure->code() == EDQUOT);
}

int execute(const Invocation& invocation) {
  try {
    const Console console;
    return invocation.run(invocation.arguments);
  } catch (const Error& error) {
    complain(error.what());
    // Looking for a hint may ask the remote again.
    if (dynamic_cast<const RemoteError*>(&error) != nullptr) return failed;
    const auto hint = disk_is_full(error) ? after_full_disk(invocation.command)
                                          : likely_mistake(invocation.command, invocation.arguments);
    if (hint) complain(*hint);
    return dynamic_cast<const ArgumentError*>(&error) != nullptr ? bad_usage : failed;
  }
}

int run(int argc, char** argv) {
  // A write past `ulimit -f` then fails as on a full disk, and is cleaned up.
  std::signal(SIGXFSZ, SIG_IGN);
  const std::variant<Invocation, int> parsed = parse_command_line(argc, argv);
  const auto* invocation = std::get_if<Invocation>(&parsed);
  const int status = invocation != nullptr ? execute(*invocation) : std::get<int>(parsed);
  flush_output();
  return status;
}

}  // namespace
}  // namespace mstore::cli

int main(int argc, char** argv) {
  using namespace mstore::cli;
  try {
    return run(argc, argv);
  } catch (const Interrupted& interrupted) {
    std::raise(interrupted.signal);
    return 128 + interrupted.signal;
  } catch (const std::bad_alloc&) {
    complain("out of memory");
  } catch (const std::exception& error) {
    complain(error.what());
  }
  return failed;
}
