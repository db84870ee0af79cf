#include "base/cpu_quota.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <vector>

#include "base/arithmetic.hpp"
#include "base/text.hpp"

namespace mstore {
namespace {

using Words = std::vector<std::string_view>;

/// Empty if it cannot be read.
std::string kernel_text(const std::string& path) {
  std::string text;
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return text;
  std::array<char, 4096> block{};
  for (ssize_t got = 0; (got = TEMP_FAILURE_RETRY(::read(descriptor, block.data(), block.size()))) > 0;)
    text.append(block.data(), static_cast<std::size_t>(got));
  ::close(descriptor);
  return text;
}

Words split_at(std::string_view text, char separator) {
  Words words;
  for (std::size_t start = 0; start < text.size(); start += words.back().size() + 1)
    words.push_back(text.substr(start, text.find(separator, start) - start));
  return words;
}

bool lists_cpu(std::string_view controllers) {
  return std::ranges::count(split_at(controllers, ','), "cpu") > 0;
}

/// Undoes escapes such as "\040", and drops a last '/' so that paths can be joined.
std::string mounted_path(std::string_view word) {
  std::string path;
  for (std::size_t i = 0; i < word.size(); ++i) {
    unsigned char code = 0;
    const bool escaped = word[i] == '\\' && i + 3 < word.size() &&
                         std::from_chars(&word[i + 1], &word[i + 1] + 3, code, 8).ec == std::errc();
    path += escaped ? static_cast<char>(code) : word[i];
    if (escaped) i += 3;
  }
  if (path.ends_with('/')) path.pop_back();
  return path;
}

/// The process's group in one version's hierarchy, from lines of "ID:CONTROLLERS:PATH".
std::optional<std::string_view> group_in(std::string_view groups, bool version_2) {
  for (const std::string_view line : split_at(groups, '\n')) {
    const Words parts = split_at(line, ':');
    if (parts.size() < 3 || !(version_2 ? parts[1].empty() : lists_cpu(parts[1]))) continue;
    const std::string_view path = line.substr(parts[0].size() + parts[1].size() + 2);
    return path == "/" ? "" : path;
  }
  return {};
}

/// 0 for "max" and "-1", which mean no limit.
std::uint64_t leading_number(std::string_view text) {
  std::uint64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

std::uint64_t quota_of_group(const std::string& folder, bool version_2) {
  const std::string text = kernel_text(folder + (version_2 ? "/cpu.max" : "/cpu.cfs_quota_us"));
  const std::uint64_t quota = leading_number(text);
  if (quota == 0) return UINT_MAX;
  const std::uint64_t period = leading_number(version_2 ? text.substr(text.find(' ') + 1)
                                                        : kernel_text(folder + "/cpu.cfs_period_us"));
  return period == 0 ? UINT_MAX : divide_up(quota, period);
}

}  // namespace

std::optional<unsigned> cpu_quota(const std::string& process) {
  const std::string groups = kernel_text(process + "/cgroup");
  const std::string mounts = kernel_text(process + "/mountinfo");
  std::uint64_t least = UINT_MAX;
  for (const std::string_view line : split_at(mounts, '\n')) {
    // ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS... - TYPE SOURCE CONTROLLERS
    const std::size_t dash = line.find(" - cgroup");
    if (dash == std::string_view::npos) continue;
    const Words place = split_at(line.substr(0, dash), ' ');
    const Words kind = split_at(line.substr(dash + 3), ' ');
    const bool version_2 = kind.front() == "cgroup2";
    const std::optional<std::string_view> group = group_in(groups, version_2);
    if (place.size() < 5 || !group || (!version_2 && !lists_cpu(kind.back()))) continue;
    // A container sees only its own part of the hierarchy.
    const std::string root = mounted_path(place[3]);
    if (!cat(*group, "/").starts_with(root + "/") || group->substr(root.size()).starts_with("/..")) continue;
    for (std::string_view below = group->substr(root.size());; below = below.substr(0, below.rfind('/'))) {
      least = std::min(least, quota_of_group(cat(mounted_path(place[4]), below), version_2));
      if (below.empty()) break;
    }
  }
  return least < UINT_MAX ? std::optional(static_cast<unsigned>(least)) : std::nullopt;
}

}  // namespace mstore
