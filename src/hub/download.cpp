#include "hub/download.hpp"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <deque>
#include <filesystem>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/text.hpp"

namespace mstore::hub {
namespace {

constexpr unsigned usual_connections = 8;
constexpr std::uint64_t smallest_part = 4 << 20;
constexpr std::uint64_t largest_part = 64 << 20;
/// What an interruption loses of each part, at most.
constexpr std::uint64_t note_interval = 256 << 10;

os::File open_to_write(const std::string& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
  if (descriptor < 0) throw SystemError(errno, "create", path);
  return {descriptor, path};
}

void require_space(const std::string& directory, std::uint64_t bytes) {
  std::error_code unknown;
  const std::uint64_t available = std::filesystem::space(directory, unknown).available;
  if (bytes <= available) return;
  throw SystemError(ENOSPC, cat("download ", bytes, " bytes into the ", available, " that are free at"),
                    directory);
}

}  // namespace

struct Downloads::Job {
  std::string file;
  std::string path;
  std::string note;
  std::uint64_t size = 0;
  std::uint64_t part_size = 0;
  /// The bytes of each part that an earlier attempt brought.
  std::vector<std::uint64_t> done;
  std::atomic<std::size_t> unfinished = 0;
  bool sound = false;

  Service::Range range(std::size_t part) const {
    return {part * part_size, std::min(size, (part + 1) * part_size)};
  }
};

void Downloads::fetch(const std::set<std::string>& files) {
  for (const std::string& file : files) require_hash(file);
  // A first mismatch may be what a power cut left.
  std::set<std::string> left = files;
  for (int mismatches = 0; !left.empty();) {
    if (mismatches == 2) {
      throw CorruptError(cat(quote_some({left.begin(), left.end()}),
                             " came twice with another hash than the hub lists; ",
                             "check any proxy or HF_ENDPOINT, and import it again"));
    }
    try {
      left = attempt(left);
      ++mismatches;
    } catch (const Service::RangesIgnored&) {
      in_ranges_ = false;
    }
  }
}

/// The hub hides a gated model's hashes, and says why only when a file is asked for.
void Downloads::require_hash(const std::string& file) const {
  const File& listed = listing_.files.at(file);
  if (listed.has_hash()) return;
  const auto refuse = [&](auto&&...) {
    throw FormatError(
        cat("the hub lists no hash for ", quote(file), ", so it cannot be checked; check HF_ENDPOINT"));
  };
  service_.read(call_, listing_, file, {0, listed.size}, refuse);
  refuse();
}

/// Gives those that failed their hash.
std::set<std::string> Downloads::attempt(const std::set<std::string>& files) const {
  std::deque<Job> jobs;
  std::set<std::string> hashes;
  std::vector<std::pair<Job*, std::size_t>> parts;
  std::uint64_t total = 0;
  std::uint64_t held = 0;
  for (const std::string& file : files) {
    if (!hashes.insert(listing_.files.at(file).hash).second) continue;
    Job& job = jobs.emplace_back();
    job.file = file;
    job.size = listing_.files.at(file).size;
    total += job.size;
    prepare(job);
    for (std::size_t part = 0; part < job.done.size(); ++part) {
      parts.emplace_back(&job, part);
      held += job.done[part];
    }
    require_space(os::parent_of(stem_), total - held);
  }

  call_.begin("downloading", total - held);
  call_.together(parts.size(), net::connection_count(usual_connections),
                 [&](const net::Call& call, std::size_t i) {
                   Job& job = *parts[i].first;
                   fetch_part(call, job, parts[i].second);
                   if (--job.unfinished == 0) job.sound = listing_.files.at(job.file).is_at(job.path, call);
                 });

  std::set<std::string> unsound;
  for (const Job& job : jobs) {
    if (job.sound) continue;
    for (const std::string& path : {job.note, job.path}) call_.context().file_system().remove(path);
    unsound.insert(job.file);
  }
  return unsound;
}

void Downloads::prepare(Job& job) const {
  job.part_size = std::max<std::uint64_t>(job.size, 1);
  if (in_ranges_)
    job.part_size =
        std::clamp(divide_up(job.size, std::uint64_t{usual_connections}), smallest_part, largest_part);
  job.path = path_of(job.file);
  job.note = cat(job.path, ".", job.part_size);
  job.done.resize(std::max<std::uint64_t>(divide_up(job.size, job.part_size), 1));
  job.unfinished = job.done.size();

  const std::span<std::byte> noted = std::as_writable_bytes(std::span(job.done));
  const std::optional<os::File> note = os::File::open_if_present(job.note);
  if (!note || note->status().size != noted.size() || !os::status(job.path)) {
    call_.context().file_system().write_all(open_to_write(job.note), 0, noted);
    return;
  }
  note->read(0, noted);
  for (std::size_t part = 0; part < job.done.size(); ++part)
    job.done[part] = std::min(job.done[part], job.range(part).end - job.range(part).begin);
}

void Downloads::fetch_part(const net::Call& call, const Job& job, std::size_t part) const {
  os::FileSystem& file_system = call.context().file_system();
  const os::File data = open_to_write(job.path);
  const os::File note = open_to_write(job.note);
  const Service::Range range = job.range(part);
  std::uint64_t noted = job.done[part];
  service_.read(call, listing_, job.file, {range.begin + noted, range.end},
                [&](std::uint64_t offset, std::span<const std::byte> bytes) {
                  file_system.write_all(data, offset, bytes);
                  call.advance(std::ssize(bytes));
                  const std::uint64_t reached = offset + bytes.size();
                  if (reached < range.end && reached - range.begin < noted + note_interval) return;
                  noted = reached - range.begin;
                  file_system.write_all(note, part * sizeof noted, std::as_bytes(std::span(&noted, 1)));
                });
}

}  // namespace mstore::hub
