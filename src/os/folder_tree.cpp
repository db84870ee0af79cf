#include "os/folder_tree.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include "base/text.hpp"

namespace mstore::os {
namespace {

std::optional<struct stat> entry_at(const std::string& path) {
  struct stat found{};
  if (::lstat(path.c_str(), &found) != 0) return {};
  return found;
}

}  // namespace

std::uint64_t tree_size(const std::string& path) {
  const std::optional<struct stat> entry = entry_at(path);
  if (entry && S_ISREG(entry->st_mode)) return static_cast<std::uint64_t>(entry->st_size);
  if (!entry || !S_ISDIR(entry->st_mode) || ::access(path.c_str(), R_OK) != 0) return 0;
  std::uint64_t total = 0;
  for (const std::string& name : list_directory(path)) total += tree_size(cat(path, "/", name));
  return total;
}

void make_read_only(const std::string& path) {
  const std::optional<struct stat> entry = entry_at(path);
  if (!entry || S_ISLNK(entry->st_mode)) return;
  if (S_ISDIR(entry->st_mode)) {
    for (const std::string& name : list_directory(path)) make_read_only(cat(path, "/", name));
  }
  ::chmod(path.c_str(), entry->st_mode & 07555);
}

void remove_tree(FileSystem& file_system, const std::string& path) {
  const std::optional<struct stat> entry = entry_at(path);
  if (!entry) return;
  if (S_ISDIR(entry->st_mode)) {
    ::chmod(path.c_str(), (entry->st_mode & 07777) | S_IRWXU);
    for (const std::string& name : list_directory(path)) remove_tree(file_system, cat(path, "/", name));
  }
  file_system.remove(path);
}

}  // namespace mstore::os
