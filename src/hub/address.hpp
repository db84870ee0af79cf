#pragma once

#include <string>
#include <string_view>

namespace mstore::hub {

/// `hf://ORG/MODEL[@REVISION]`.
struct Address {
  /// "ORG/MODEL", or "MODEL" for the oldest.
  std::string repository;
  std::string revision = "main";

  /// Throws `ArgumentError`.
  static Address parse(const std::string& source);
  std::string text() const;
  /// "ORG--MODEL", as huggingface_hub spells it in a file's name.
  std::string flat_name() const;
};

/// Whether it is the 40 digits of a Git hash.
bool is_git_hash(std::string_view text);

}  // namespace mstore::hub
