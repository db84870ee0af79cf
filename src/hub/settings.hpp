#pragma once

#include <string>

namespace mstore::hub {

/// What huggingface_hub takes from the environment.
struct Settings {
  /// With no '/' at its end.
  std::string endpoint;
  /// Empty if there is none.
  std::string token;
  /// Where the token came from, for messages.
  std::string token_source;
  /// huggingface_hub's own cache, which is only read. Empty if there is no home.
  std::string local_cache;
  bool offline = false;

  static Settings from_environment();
};

}  // namespace mstore::hub
