#include "hub/settings.hpp"

#include <algorithm>
#include <initializer_list>

#include "base/text.hpp"
#include "base/variables.hpp"
#include "mstore/error.hpp"
#include "os/small_file.hpp"

namespace mstore::hub {
namespace {

bool is_switched_on(const char* name) {
  const std::string value = lower_case(environment_variable(name));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

/// The first of these variables that is set, or else `inside` within `parent`.
std::string path_setting(std::initializer_list<const char*> names, const std::string& parent,
                         std::string_view inside) {
  for (const char* name : names) {
    if (!environment_variable(name).empty()) return os::absolute(environment_variable(name));
  }
  return parent.empty() ? "" : cat(parent, "/", inside);
}

void find_token(Settings& settings, const std::string& home) {
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    settings.token = trimmed(environment_variable(name));
    settings.token_source = name;
    if (!settings.token.empty()) return;
  }
  const std::string file = path_setting({"HF_TOKEN_PATH"}, home, "token");
  if (!file.empty()) settings.token = trimmed(os::read_small_file(file).value_or(""));
  settings.token_source = quote(file);
}

}  // namespace

Settings Settings::from_environment() {
  const std::string caches = path_setting({"XDG_CACHE_HOME"}, environment_variable("HOME"), ".cache");
  const std::string home = path_setting({"HF_HOME"}, caches, "huggingface");
  Settings settings;
  settings.local_cache = path_setting({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home, "hub");
  settings.offline = is_switched_on("HF_HUB_OFFLINE") || is_switched_on("TRANSFORMERS_OFFLINE");
  if (settings.offline) return settings;

  settings.endpoint = environment_variable("HF_ENDPOINT").empty() ? "https://huggingface.co"
                                                                  : environment_variable("HF_ENDPOINT");
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (!is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) find_token(settings, home);
  if (!std::ranges::all_of(settings.token, [](char c) { return c > ' ' && c <= '~'; })) {
    throw ArgumentError(cat("the token in ", settings.token_source,
                            " holds a blank, or a character that no token has; copy it again"));
  }
  return settings;
}

}  // namespace mstore::hub
