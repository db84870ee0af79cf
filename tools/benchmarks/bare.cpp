// The floor for verify and for copy mode: `bare hash|read FILE` does only that, on all cores, and prints
// the milliseconds.

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <string_view>
#include <thread>
#include <vector>

#define XXH_INLINE_ALL
#include <xxhash.h>

int main(int argc, char** argv) {
  const int file = argc == 3 ? open(argv[2], O_RDONLY) : -1;
  cpu_set_t cores;
  if (file < 0 || sched_getaffinity(0, sizeof cores, &cores) != 0) return 2;
  const bool hashing = std::string_view(argv[1]) == "hash";
  const auto size = static_cast<std::size_t>(lseek(file, 0, SEEK_END));
  const std::size_t step = hashing ? 2 << 20 : 8 << 20;

  const auto start = std::chrono::steady_clock::now();
  void* memory = hashing ? mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0)
                         : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return 1;
  madvise(memory, size, MADV_HUGEPAGE);
  std::atomic<std::size_t> next = 0;
  std::atomic<std::uint64_t> sum = 0;
  {
    std::vector<std::jthread> threads(static_cast<std::size_t>(CPU_COUNT(&cores)));
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (std::size_t at = next.fetch_add(step); at < size; at = next.fetch_add(step)) {
          char* part = static_cast<char*>(memory) + at;
          const std::size_t length = std::min(step, size - at);
          sum += hashing ? XXH3_128bits(part, length).low64
                         : static_cast<std::uint64_t>(pread(file, part, length, static_cast<off_t>(at)));
        }
      });
    }
  }
  std::printf("%f\n",
              std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  return hashing || sum == size ? 0 : 1;
}
