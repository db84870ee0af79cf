// The floors for verify, copy mode and a durable save: each does only that, and prints its milliseconds.
//   bare hash|read FILE       on all cores
//   bare write FILE COPY      also prints the part that was spent in the disk's own flush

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

namespace {

using Clock = std::chrono::steady_clock;
constexpr std::size_t block = 2 << 20;

void print_time_since(Clock::time_point start) {
  std::printf("%f\n", std::chrono::duration<double, std::milli>(Clock::now() - start).count());
}

bool read_on_all_cores(int file, std::size_t size, bool hashing) {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) return false;
  // Long reads are the quickest from a cold disk.
  const std::size_t step = hashing ? block : 32 * block;
  const auto start = Clock::now();
  void* memory = hashing ? mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0)
                         : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return false;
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
  print_time_since(start);
  return hashing || sum == size;
}

bool write_and_sync(int file, std::size_t size, const char* path) {
  const void* source = mmap(nullptr, size, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
  const auto start = Clock::now();
  const int copy = open(path, O_WRONLY | O_CREAT | O_EXCL, 0666);
  if (source == MAP_FAILED || copy < 0 || fallocate(copy, 0, 0, static_cast<off_t>(size)) != 0) return false;
  for (std::size_t at = 0; at < size; at += block) {
    const std::size_t length = std::min(block, size - at);
    if (write(copy, static_cast<const char*>(source) + at, length) != static_cast<ssize_t>(length))
      return false;
    sync_file_range(copy, static_cast<off_t>(at), block, SYNC_FILE_RANGE_WRITE);
  }
  sync_file_range(copy, 0, 0,
                  SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
  const auto handed_over = Clock::now();
  if (fdatasync(copy) != 0) return false;
  print_time_since(start);
  print_time_since(handed_over);
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  const int file = argc >= 3 ? open(argv[2], O_RDONLY) : -1;
  if (file < 0) return 2;
  const auto size = static_cast<std::size_t>(lseek(file, 0, SEEK_END));
  const bool done = argc == 4 ? write_and_sync(file, size, argv[3])
                              : read_on_all_cores(file, size, std::string_view(argv[1]) == "hash");
  return done ? 0 : 1;
}
