#include "remote/backends/s3/settings.hpp"

#include <fcntl.h>
#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <vector>

#include "base/text.hpp"
#include "base/variables.hpp"
#include "mstore/error.hpp"
#include "os/file.hpp"

namespace mstore::remote::s3 {
namespace {

constexpr std::size_t most_settings_bytes = 16 << 20;

std::string value_in(const Section& section, const std::string& key) {
  const auto found = section.find(key);
  return found != section.end() ? found->second : "";
}

/// `profile  "a b"` is `profile a b`.
std::string section_name(std::string_view text) {
  text = trimmed(text);
  const std::string_view kind = text.substr(0, text.find_first_of(" \t"));
  if (kind != "profile" && kind != "services") return std::string(text);
  std::string_view name = trimmed(text.substr(kind.size()));
  if (name.size() >= 2 && (name.front() == '"' || name.front() == '\'') && name.back() == name.front())
    name = name.substr(1, name.size() - 2);
  return name.empty() ? std::string(kind) : cat(kind, " ", name);
}

std::string home_folder() {
  if (std::string home = environment_variable("HOME"); !home.empty()) return home;
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> buffer(16384);
  ::getpwuid_r(::getuid(), &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? found->pw_dir : "";
}

std::string settings_path(const std::string& given, const char* usual) {
  const std::string path = given.empty() ? usual : given;
  return path.starts_with("~/") ? home_folder() + path.substr(1) : path;
}

}  // namespace

std::map<std::string, Section> parse_settings_file(std::string_view text, const std::string& path) {
  std::map<std::string, Section> sections;
  Section* section = nullptr;
  // The setting that deeper lines belong to.
  std::string outer;
  std::size_t outer_indent = 0;
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  for (std::size_t number = 1; !text.empty(); ++number) {
    const std::string_view whole = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(whole.size() + 1, text.size()));
    const std::string_view line = trimmed(whole);
    if (line.empty() || line[0] == '#' || line[0] == ';') continue;
    const auto indent = static_cast<std::size_t>(line.data() - whole.data());
    const bool deeper = !outer.empty() && indent > outer_indent;
    if (deeper && !(*section)[outer].empty()) {
      (*section)[outer] += cat("\n", line);
      continue;
    }
    if (!deeper && line[0] == '[' && line.find(']') != std::string_view::npos) {
      section = &sections[section_name(line.substr(1, line.rfind(']') - 1))];
      outer.clear();
      continue;
    }
    const std::size_t sign = line.find_first_of(deeper ? "=" : "=:");
    if (section == nullptr || sign == 0 || sign > 256)
      throw ArgumentError(cat("line ", number, " of ", quote(path),
                              " is malformed: it must be '[SECTION]', or "
                              "'NAME = VALUE' within a section"));
    const std::string key = lower_case(trimmed(line.substr(0, sign)));
    (*section)[deeper ? cat(outer, ".", key) : key] = trimmed(line.substr(sign + 1));
    if (deeper) continue;
    outer = key;
    outer_indent = indent;
  }
  return sections;
}

std::optional<std::string> read_small_file(const std::string& path) {
  // Not by its size, since it may be /dev/null or a pipe.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return std::nullopt;
  const os::File file(descriptor, path);
  std::string text;
  for (std::array<char, 16384> buffer{};;) {
    const ssize_t length = ::read(descriptor, buffer.data(), buffer.size());
    if (length == 0) return text;
    if (length < 0 && errno != EINTR) return std::nullopt;
    if (length > 0) text.append(buffer.data(), static_cast<std::size_t>(length));
    if (text.size() > most_settings_bytes)
      throw ArgumentError(cat(quote(path), " is over 16 MiB, too long for settings or a token"));
  }
}

Settings Settings::read() {
  Settings settings;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t sign = text.find('=');
    if (text.starts_with("AWS_") && sign != std::string_view::npos)
      settings.variables_.emplace(text.substr(0, sign), text.substr(sign + 1));
  }
  settings.config.path = settings_path(settings.variable("AWS_CONFIG_FILE"), "~/.aws/config");
  settings.credentials.path =
      settings_path(settings.variable("AWS_SHARED_CREDENTIALS_FILE"), "~/.aws/credentials");
  settings.read_files();
  return settings;
}

Settings Settings::reread() const {
  Settings settings = *this;
  settings.read_files();
  return settings;
}

void Settings::read_files() {
  profile = variable("AWS_PROFILE");
  if (profile.empty()) profile = variable("AWS_DEFAULT_PROFILE");
  if (profile.empty()) profile = "default";
  auto in_config = parse_settings_file(read_small_file(config.path).value_or(""), config.path);
  auto in_credentials = parse_settings_file(read_small_file(credentials.path).value_or(""), credentials.path);
  const std::string name = "profile " + profile;
  if (profile != "default" && !in_config.contains(name) && !in_credentials.contains(profile)) {
    std::vector<std::string> known;
    for (const auto& [other, unused] : in_credentials) known.push_back(other);
    for (const auto& [other, unused] : in_config) {
      if (other.starts_with("profile ")) known.push_back(other.substr(8));
    }
    throw ArgumentError(cat("AWS_PROFILE names ", quote(profile), ", but ", quote(config.path), " has no [",
                            printable(name), "] and ", quote(credentials.path), " no [", printable(profile),
                            "]", suggestion(profile, known)));
  }
  config.profile = in_config[profile == "default" && !in_config.contains(name) ? profile : name];
  credentials.profile = in_credentials[profile];
  const std::string chosen = in_profile("services");
  if (!chosen.empty() && !in_config.contains("services " + chosen))
    throw ArgumentError(cat("the profile ", quote(profile), " uses [services ", printable(chosen),
                            "], which ", quote(config.path), " lacks"));
  services = in_config["services " + chosen];
}

std::string Settings::File::get(const std::string& key) const {
  return value_in(profile, key);
}

std::string Settings::variable(const std::string& name) const {
  return value_in(variables_, name);
}

std::string Settings::in_profile(const std::string& key) const {
  return (credentials.profile.contains(key) ? credentials : config).get(key);
}

std::string Settings::get(const std::string& name, const std::string& key) const {
  const std::string value = variable(name);
  return value.empty() ? in_profile(key) : value;
}

bool Settings::is_true(const std::string& name, const std::string& key) const {
  return lower_case(get(name, key)) == "true";
}

std::optional<unsigned> Settings::count(const std::string& name, const std::string& key) const {
  const std::string text = get(name, key);
  if (text.empty()) return std::nullopt;
  const std::uint64_t number = parse_count(text).value_or(0);
  if (number == 0 || number > 1000)
    throw ArgumentError(
        cat(variable(name).empty() ? key : name, " is ", quote(text), "; set it to a number from 1 to 1000"));
  return static_cast<unsigned>(number);
}

}  // namespace mstore::remote::s3
