#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace mstore::torch {

/// What a TorchScript module's source declares. Its pickle does not tell a buffer from any other attribute.
struct ScriptModule {
  std::set<std::string, std::less<>> parameters;
  /// Empty in archives from before PyTorch 1.6, where every other tensor is a buffer.
  std::optional<std::set<std::string, std::less<>>> buffers;
};

/// Reads the heads of the classes in an archive's source, as text.
class ScriptClasses {
 public:
  /// `read` gives a member of the archive, such as "code/__torch__.py", or nothing.
  explicit ScriptClasses(std::function<std::string_view(const std::string&)> read) : read_(std::move(read)) {}

  /// Null unless the dotted name is of a module's class.
  const ScriptModule* find(std::string_view type);

 private:
  void scan(const std::string& package, std::string_view source);

  std::function<std::string_view(const std::string&)> read_;
  std::set<std::string> scanned_;
  std::map<std::string, ScriptModule, std::less<>> modules_;
};

}  // namespace mstore::torch
