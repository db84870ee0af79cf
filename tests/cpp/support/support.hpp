#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "mstore/mstore.hpp"
#include "os/context.hpp"

namespace mstore::test {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

inline constexpr std::int64_t chunk = 2 << 20;

/// `usual`, or `longer` under MSTORE_LONG_TESTS=1.
unsigned effort(unsigned usual, unsigned longer);

/// The real file system without its syncs, which no test could observe. The calls of the thread
/// that makes it use it while it lives.
class QuickDisk : public os::FileSystem {
 public:
  explicit QuickDisk(std::uint64_t segment_size = EnvironmentScope::innermost().segment_size)
      : scope_({this, segment_size}) {}
  void sync(const os::File&) override {}
  void sync_directory(const std::string&) override {}

 private:
  EnvironmentScope scope_;
};

/// An empty directory, with a store in it that does not exist yet.
class Scratch : public testing::Test {
 protected:
  Scratch();
  ~Scratch() override;

  QuickDisk quick_disk;
  const fs::path directory;
  const Store store{directory / "store"};
  Names warnings;
  const Monitor monitor{nullptr, [this](const std::string& message) { warnings.push_back(message); }};
};

/// Bytes that depend on the seed alone, and that no other seed gives at any offset.
TensorView noise(std::uint64_t seed, std::int64_t size);
/// A model that can be checked by itself: each tensor is `noise` of its name.
Dict model_of(const std::vector<std::uint64_t>& seeds, std::int64_t size = 1000);
/// Throws unless it is such a model.
void require_intact(const Value& tree);
/// A tensor of these chunks, in which seed 0 stands for zeros.
TensorView chunks_of(const std::vector<std::uint64_t>& seeds, std::int64_t tail = 0);
/// Floats from `first` upwards.
TensorView counting(std::int64_t length, float first = 1);
bool same(const Value& a, const Value& b);

/// For checks that run in a child process, or whose failure a test expects.
void require(bool condition, const std::string& complaint);

/// The message of the `Expected` that `work` throws.
template <typename Expected>
std::string message_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Expected& error) {
    return error.what();
  }
  return "nothing was thrown";
}
testing::AssertionResult mentions(const std::string& text, const std::string& part);

std::string read_file(const fs::path& path);
void write_file(const fs::path& path, std::string_view bytes);
void flip_byte(const fs::path& path, std::uint64_t position);
/// Flips a stored byte of a tensor.
void rot(const Store& store, const Ref& ref, const std::string& tensor);
std::vector<fs::path> files_in(const fs::path& directory);
/// Temporary files, and manifests and segments that no version uses.
Names litter_in(const Store& store);

/// By all of this process's threads, with system calls.
std::uint64_t bytes_read();

struct Mapped {
  std::size_t areas = 0;
  std::uint64_t bytes = 0;
};
/// This process's mappings of the files in a directory.
Mapped mapped_under(const fs::path& directory);

/// Runs `work` in a child process, whose exit status is 0, or 1 if it throws.
pid_t spawn(const std::function<void()>& work);
/// The exit status, or minus the signal.
int wait_for(pid_t child);

}  // namespace mstore::test
