#include "formats/torch/script.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace mstore::torch {
namespace {

/// From a line such as `__buffers__ = ["running_mean", "running_var", ]`.
std::set<std::string, std::less<>> quoted_names(std::string_view line) {
  std::set<std::string, std::less<>> names;
  for (std::size_t start = line.find('"'); start != std::string_view::npos;) {
    const std::size_t end = line.find('"', start + 1);
    if (end == std::string_view::npos) break;
    names.emplace(line.substr(start + 1, end - start - 1));
    start = line.find('"', end + 1);
  }
  return names;
}

}  // namespace

const ScriptModule* ScriptClasses::find(std::string_view type) {
  if (!type.starts_with("__torch__.")) return nullptr;
  if (const std::string package(type.substr(0, type.rfind('.'))); scanned_.insert(package).second) {
    std::string path = package;
    std::ranges::replace(path, '.', '/');
    // No other spelling may lead to the same member, which would be read again for each.
    if (package.find('/') == std::string::npos) scan(package, read_(cat("code/", path, ".py")));
  }
  const auto found = modules_.find(type);
  return found == modules_.end() ? nullptr : &found->second;
}

void ScriptClasses::scan(const std::string& package, std::string_view source) {
  constexpr std::string_view opening = "class ";
  constexpr std::string_view closing = "(Module):";
  ScriptModule* current = nullptr;
  while (!source.empty()) {
    const std::string_view line = source.substr(0, source.find('\n'));
    source.remove_prefix(std::min(line.size() + 1, source.size()));
    if (line.starts_with(opening)) {
      const std::string_view name =
          line.substr(opening.size(), line.size() - opening.size() - closing.size());
      current = line.ends_with(closing) ? &modules_[cat(package, ".", name)] : nullptr;
    } else if (current != nullptr && line.starts_with("  __parameters__ = ")) {
      current->parameters = quoted_names(line);
    } else if (current != nullptr && line.starts_with("  __buffers__ = ")) {
      current->buffers = quoted_names(line);
    }
  }
}

}  // namespace mstore::torch
