#include "formats/folder/file_filter.hpp"

#include <algorithm>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder/weight_files.hpp"

namespace mstore {
namespace {

bool matches_path_or_folder(const std::string& glob, const std::string& path) {
  for (std::size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
    if (matches_any({glob}, path.substr(0, end)) || glob == path.substr(0, end + 1)) return true;
  }
  return !path.ends_with('/') && matches_any({glob}, path);
}

bool is_configuration(const std::string& path) {
  return matches_any(
             {"*.json", "*.yaml", "*.yml", "*.jinja", "*.model", "*.tiktoken", "*vocab*.txt", "*merges.txt"},
             path) &&
         role_by_name(path).kind == FileRole::Kind::other;
}

}  // namespace

FileFilter::FileFilter(const Globs& select, const Globs& exclude, std::string within)
    : select_(select),
      selected_(select),
      exclude_(exclude),
      within_(std::move(within)),
      idle_selections_(select),
      idle_exclusions_(exclude) {}

std::size_t FileFilter::position_of(const std::string& path) const {
  return static_cast<std::size_t>(std::ranges::find(select_, path) - select_.begin());
}

bool FileFilter::excludes(const std::string& path) const {
  return std::ranges::any_of(exclude_,
                             [&](const std::string& glob) { return matches_path_or_folder(glob, path); });
}

bool FileFilter::takes(const std::string& path) {
  std::erase_if(idle_exclusions_,
                [&](const std::string& glob) { return matches_path_or_folder(glob, path); });
  const bool selected = !selects() || selected_.matches(path);
  if (selected)
    std::erase_if(idle_selections_, [&](const std::string& glob) { return matches_any({glob}, path); });
  if (!path.starts_with(within_) || excludes(path)) return false;
  if (!selected && is_configuration(path)) unselected_configuration_.push_back(path);
  return selected;
}

bool FileFilter::enters(const std::string& folder) {
  std::erase_if(idle_exclusions_,
                [&](const std::string& glob) { return matches_path_or_folder(glob, folder); });
  // A glob that has not matched yet may be meant for a file in it.
  return !excludes(folder) || !idle_exclusions_.empty() || !idle_selections_.empty();
}

void FileFilter::require_exclusions_matched(const std::string& origin) const {
  if (idle_exclusions_.empty()) return;
  throw NotFoundError(cat("nothing in ", quote(origin), " matches ", quote_some(idle_exclusions_),
                          "; exclude takes globs on paths within it, such as '*.bin' or 'onnx'"));
}

void FileFilter::report(const std::string& origin, const std::set<std::string>& folders) const {
  if (!idle_selections_.empty())
    report_warning(
        cat("no file in ", quote(origin), " matches ", quote_some(idle_selections_), " of select"));
  std::vector<std::string> missed = unselected_configuration_;
  std::erase_if(missed, [&](const std::string& path) {
    const std::string folder = path.substr(0, path.rfind('/') + 1);
    return !folder.empty() && !folders.contains(folder);
  });
  if (missed.empty()) return;
  report_warning(cat("select leaves out configuration files of ", quote(origin), ": ", quote_some(missed),
                     "; select them too, or name them in exclude"));
}

}  // namespace mstore
