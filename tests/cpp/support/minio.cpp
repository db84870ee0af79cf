#include "support/minio.hpp"

#include <netinet/in.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <random>
#include <stdexcept>
#include <vector>

#include "base/fork.hpp"
#include "base/text.hpp"
#include "remote/backends/s3/service.hpp"

namespace mstore::test {
namespace {

/// This program is build/NAME/tests/cpp/mstore_tests.
std::filesystem::path minio_program() {
  return (std::filesystem::read_symlink("/proc/self/exe") / "../../../../servers/bin/minio")
      .lexically_normal();
}

unsigned free_port() {
  const int socket = ::socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  const bool bound = ::bind(socket, reinterpret_cast<sockaddr*>(&address), size) == 0 &&
                     ::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0;
  ::close(socket);
  if (!bound) throw std::runtime_error("no port is free");
  return ntohs(address.sin_port);
}

class MinioServer {
 public:
  MinioServer() {
    if (!std::filesystem::exists(minio_program()))
      throw std::runtime_error(cat(minio_program().string(), " is missing; tools/check installs it"));
    folder_ = (std::filesystem::temp_directory_path() / "mstore-minio-XXXXXX").string();
    if (::mkdtemp(folder_.data()) == nullptr) throw std::runtime_error("cannot make " + folder_);
    const std::string address = cat("127.0.0.1:", free_port());
    set_environment("http://" + address);
    std::vector<std::string> words = {"setpriv",
                                      "--pdeathsig=KILL",
                                      "env",
                                      "-i",
                                      "HOME=" + folder_,
                                      "MINIO_ROOT_USER=testkey",
                                      "MINIO_ROOT_PASSWORD=testsecret",
                                      "MINIO_BROWSER=off",
                                      "MINIO_UPDATE=off",
                                      "MINIO_CALLHOME_ENABLE=off",
                                      minio_program(),
                                      "server",
                                      "--quiet",
                                      "--address",
                                      address,
                                      "--certs-dir",
                                      folder_ + "/certs",
                                      folder_ + "/data"};
    std::vector<char*> arguments(words.size() + 1);
    for (std::size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
    if (::posix_spawnp(&process_, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0)
      throw std::runtime_error("cannot start MinIO");
    make_bucket();
  }
  MinioServer(const MinioServer&) = delete;
  MinioServer& operator=(const MinioServer&) = delete;
  ~MinioServer() {
    if (!owner_.is_this_process()) return;
    ::kill(process_, SIGKILL);
    ::waitpid(process_, nullptr, 0);
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

 private:
  static void set_environment(const std::string& url) {
    std::vector<std::string> names;
    for (char** entry = environ; *entry != nullptr; ++entry) {
      const std::string text = *entry;
      if (text.starts_with("AWS_")) names.push_back(text.substr(0, text.find('=')));
    }
    for (const std::string& name : names) ::unsetenv(name.c_str());
    ::setenv("AWS_ENDPOINT_URL", url.c_str(), 1);
    ::setenv("AWS_ACCESS_KEY_ID", "testkey", 1);
    ::setenv("AWS_SECRET_ACCESS_KEY", "testsecret", 1);
    ::setenv("AWS_EC2_METADATA_DISABLED", "true", 1);
    ::setenv("AWS_CONFIG_FILE", "/dev/null", 1);
    ::setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null", 1);
    ::setenv("no_proxy", "127.0.0.1", 1);
  }

  static void make_bucket() {
    const net::Call call;
    remote::s3::Service service("models");
    remote::s3::Operation create{.request = {.method = "PUT"}};
    for (int attempt = 0; attempt < 2400; ++attempt, call.pause(std::chrono::milliseconds(50))) {
      try {
        const int status = service.send(call, create).status;
        if (status == 200 || status == 409) return;
      } catch (const net::ConnectionError&) {
        // It is still starting.
      }
    }
    throw std::runtime_error("MinIO did not start");
  }

  Owner owner_;
  std::string folder_;
  pid_t process_ = 0;
};

}  // namespace

std::string fresh_s3_location() {
  static const MinioServer server;
  std::random_device random;
  return cat("s3://models/", random(), "-", random());
}

bool may_skip_minio() {
  const char* const ci = std::getenv("CI");
  return !std::filesystem::exists(minio_program()) && (ci == nullptr || std::string_view(ci) != "true");
}

}  // namespace mstore::test
