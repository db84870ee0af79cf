#include "support/support.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <numeric>
#include <set>

#include "store/snapshot.hpp"

namespace mstore::test {
namespace {

fs::path new_directory() {
  std::string path = fs::temp_directory_path() / "mstore-test-XXXXXX";
  require(::mkdtemp(path.data()) != nullptr, "cannot make a temporary directory");
  return fs::canonical(path);
}

void fill_with_noise(std::uint64_t seed, std::byte* out, std::int64_t size) {
  // A prime period keeps chunks distinct, and copying is fast even in a sanitised build.
  constexpr std::int64_t period = 4093;
  std::uint64_t state = (seed + 1) * 0x9e3779b97f4a7c15;
  for (std::int64_t at = 0; at < std::min(size, period); at += 8) {
    state = (state ^ (state >> 29)) * 0xbf58476d1ce4e5b9 + 1;
    std::memcpy(out + at, &state, static_cast<std::size_t>(std::min<std::int64_t>(8, size - at)));
  }
  for (std::int64_t done = period; done < size; done *= 2)
    std::memcpy(out + done, out, static_cast<std::size_t>(std::min(done, size - done)));
}

}  // namespace

unsigned effort(unsigned usual, unsigned longer) {
  const char* flag = std::getenv("MSTORE_LONG_TESTS");
  return flag != nullptr && std::string_view(flag) == "1" ? longer : usual;
}

Scratch::Scratch() : directory(new_directory()) {}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(directory, ignored);
}

TensorView noise(std::uint64_t seed, std::int64_t size) {
  TensorView tensor = TensorView::zeros(DType::uint8, {size});
  fill_with_noise(seed, tensor.buffer().data, size);
  return tensor;
}

Dict model_of(const std::vector<std::uint64_t>& seeds, std::int64_t size) {
  Dict model;
  for (const std::uint64_t seed : seeds) model.set(std::to_string(seed), noise(seed, size));
  return model;
}

void require_intact(const Value& tree) {
  for (const Member& member : tree.as<Dict>().members) {
    const auto& name = std::get<std::string>(member.key);
    const auto& tensor = member.value.as<TensorView>();
    require(same(tensor, noise(std::stoull(name), tensor.shape().at(0))), "wrong bytes in tensor " + name);
  }
}

TensorView chunks_of(const std::vector<std::uint64_t>& seeds, std::int64_t tail) {
  TensorView tensor = TensorView::zeros(DType::uint8, {std::ssize(seeds) * chunk + tail});
  std::byte* at = tensor.buffer().data;
  for (const std::uint64_t seed : seeds) {
    if (seed != 0) fill_with_noise(seed, at, chunk);
    at += chunk;
  }
  fill_with_noise(0, at, tail);
  return tensor;
}

TensorView counting(std::int64_t length, float first) {
  std::vector<float> values(static_cast<std::size_t>(length));
  std::iota(values.begin(), values.end(), first);
  return TensorView::of(std::move(values), {length});
}

bool same(const Value& a, const Value& b) {
  return a == b;
}

void require(bool condition, const std::string& complaint) {
  if (!condition) throw std::logic_error(complaint);
}

testing::AssertionResult mentions(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << part << "' is not in: " << text;
}

std::string read_file(const fs::path& path) {
  std::string bytes(fs::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

void write_file(const fs::path& path, std::string_view bytes) {
  // A new file, since ext4 flushes one that is truncated and written again.
  fs::remove(path);
  std::ofstream out(path, std::ios::binary);
  require(out.write(bytes.data(), std::ssize(bytes)).flush().good(), "cannot write " + path.string());
}

void flip_byte(const fs::path& path, std::uint64_t position) {
  std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
  const int old = file.seekg(static_cast<std::streamoff>(position)).get();
  file.seekp(static_cast<std::streamoff>(position)).put(static_cast<char>(old ^ (1 << position % 8)));
  require(file.flush().good(), "cannot change " + path.string());
}

void rot(const Store& store, const Ref& ref, const std::string& tensor) {
  const FileRange range = store.open(ref).locate(tensor).value();
  flip_byte(range.path, range.offset + range.length / 2);
}

std::vector<fs::path> files_in(const fs::path& directory) {
  std::vector<fs::path> files;
  for (const std::string& name : os::list_directory(directory)) files.push_back(directory / name);
  return files;
}

Names litter_in(const Store& store) {
  const StoreDirectory layout(store.path());
  std::set<std::string> used;
  for (const std::string& name : store.names()) {
    for (const Version& version : store.log(name)) {
      const Digest id = Digest::parse(version.id).value();
      used.insert(layout.manifest(id));
      const Manifest manifest = read_manifest(layout, id).value();
      for (const Digest& segment : manifest.segments()) used.insert(layout.segment(segment));
    }
  }
  Names litter;
  for (const std::string& folder : {layout.tmp(), layout.manifests(), layout.arena()}) {
    for (const fs::path& file : files_in(folder)) {
      if (!used.contains(file)) litter.push_back(file);
    }
  }
  return litter;
}

std::uint64_t bytes_read() {
  std::string label;
  std::uint64_t bytes = 0;
  require(std::ifstream("/proc/self/io") >> label >> bytes && label == "rchar:", "cannot count reads");
  return bytes;
}

Mapped mapped_under(const fs::path& directory) {
  Mapped mapped;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find(directory.string()) == std::string::npos) continue;
    ++mapped.areas;
    mapped.bytes +=
        std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - std::stoull(line, nullptr, 16);
  }
  return mapped;
}

pid_t spawn(const std::function<void()>& work) {
  std::fflush(nullptr);
  const pid_t child = ::fork();
  require(child >= 0, "cannot fork");
  if (child > 0) return child;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    work();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "child process: %s\n", error.what());
    ::_exit(1);
  }
  ::_exit(0);
}

int wait_for(pid_t child) {
  int status = 0;
  require(TEMP_FAILURE_RETRY(::waitpid(child, &status, 0)) == child, "cannot wait for a child");
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

}  // namespace mstore::test
