#include "remote/backends/s3/program.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <system_error>
#include <utility>

#include "base/fork.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"
#include "net/http.hpp"
#include "os/file.hpp"

namespace mstore::remote::s3 {
namespace {

constexpr std::size_t most_output_bytes = 1 << 20;

/// Killed, unless it has been seen to end.
class Child {
 public:
  explicit Child(std::vector<std::string> arguments) {
    std::vector<char*> pointers;
    for (std::string& argument : arguments) pointers.push_back(argument.data());
    pointers.push_back(nullptr);

    // Another thread's child must not keep the pipe open.
    const HoldOffFork hold;
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw SystemError(errno, "make a pipe for", arguments[0]);
    output_ = os::File(ends[0], arguments[0]);
    const os::File far_end(ends[1], arguments[0]);
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    // It must not inherit the signals that a background thread blocks.
    posix_spawnattr_t attributes;
    sigset_t none;
    ::sigemptyset(&none);
    ::posix_spawnattr_init(&attributes);
    ::posix_spawnattr_setsigmask(&attributes, &none);
    ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    const int error = ::posix_spawnp(&process_, pointers[0], &actions, &attributes, pointers.data(), environ);
    ::posix_spawnattr_destroy(&attributes);
    ::posix_spawn_file_actions_destroy(&actions);
    if (error != 0) throw RemoteError("it cannot be started: " + std::generic_category().message(error));
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (ended_) return;
    ::kill(process_, SIGKILL);
    while (::waitpid(process_, nullptr, 0) < 0 && errno == EINTR) continue;
  }

  /// Waits briefly for output. False if none came.
  bool read_into(std::string& text) {
    pollfd waiting{.fd = closed_ ? -1 : output_.descriptor(), .events = POLLIN};
    if (::poll(&waiting, 1, ended_ ? 0 : closed_ ? 2 : 50) <= 0) return false;
    std::array<char, 4096> buffer{};
    const ssize_t length = ::read(output_.descriptor(), buffer.data(), buffer.size());
    closed_ = length == 0;
    if (length > 0) text.append(buffer.data(), static_cast<std::size_t>(length));
    return length > 0;
  }

  /// A program that ignores SIGCHLD leaves no status, which then reads as 0.
  bool has_ended() {
    if (!ended_) ended_ = ::waitpid(process_, &status_, WNOHANG) != 0;
    return ended_;
  }
  int status() const { return status_; }

 private:
  os::File output_;
  pid_t process_ = 0;
  int status_ = 0;
  bool closed_ = false;
  bool ended_ = false;
};

}  // namespace

std::optional<std::vector<std::string>> split_command(std::string_view command) {
  std::vector<std::string> words;
  bool in_word = false;
  char open_quote = 0;
  for (std::size_t i = 0; i < command.size(); ++i) {
    const char c = command[i];
    if (open_quote == 0 && (c == ' ' || c == '\t' || c == '\n' || c == '\r')) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) words.emplace_back();
    if (c == '\\' && open_quote != '\'') {
      if (++i == command.size()) return std::nullopt;
      if (open_quote != 0 && command[i] != '"' && command[i] != '\\') words.back() += c;
      words.back() += command[i];
    } else if (open_quote == 0 && (c == '"' || c == '\'')) {
      open_quote = c;
    } else if (open_quote != 0 && c == open_quote) {
      open_quote = 0;
    } else {
      words.back() += c;
    }
  }
  if (open_quote != 0) return std::nullopt;
  return words;
}

std::string output_of(const net::Call& call, std::vector<std::string> arguments) {
  // Long, since it may be waiting for a person.
  const std::chrono::milliseconds limit = 10 * net::patience(call);
  const auto deadline = std::chrono::steady_clock::now() + limit;
  Child child(std::move(arguments));
  std::string text;
  // Not to the end of the output, which an agent that it started may keep open.
  for (bool ended = false; child.read_into(text) || !ended; ended = child.has_ended()) {
    call.report();
    if (text.size() > most_output_bytes) throw RemoteError("it prints more than 1 MiB");
    if (!ended && std::chrono::steady_clock::now() > deadline)
      throw RemoteError(cat("it did not finish within ", limit.count(), " ms"));
  }
  if (WIFSIGNALED(child.status()))
    throw RemoteError(cat("it was ended by signal ", WTERMSIG(child.status())));
  if (child.status() != 0) throw RemoteError(cat("it exited with status ", WEXITSTATUS(child.status())));
  return text;
}

}  // namespace mstore::remote::s3
