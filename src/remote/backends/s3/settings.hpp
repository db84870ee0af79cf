#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace mstore::remote::s3 {

/// A nested setting is named as "s3.addressing_style".
using Section = std::map<std::string, std::string>;

/// The sections of an AWS settings file, by names such as "profile prod". Throws `ArgumentError`, which names
/// the line and never shows it.
std::map<std::string, Section> parse_settings_file(std::string_view text, const std::string& path);

/// Empty if it cannot be opened. Throws `ArgumentError` past 16 MiB.
std::optional<std::string> read_small_file(const std::string& path);

/// The AWS command's variables, and the chosen profile in its two files.
class Settings {
 public:
  /// Throws `ArgumentError` for a malformed file or an unknown profile.
  static Settings read();
  /// The same variables, with the files as they are now.
  Settings reread() const;

  /// Each of these is empty if it is unset.
  std::string variable(const std::string& name) const;
  std::string in_profile(const std::string& key) const;
  /// The variable, or else the profile's setting.
  std::string get(const std::string& name, const std::string& key) const;
  bool is_true(const std::string& name, const std::string& key) const;
  /// From 1 to 1,000.
  std::optional<unsigned> count(const std::string& name, const std::string& key) const;

  struct File {
    std::string path;
    Section profile;

    std::string get(const std::string& key) const;
  };
  std::string profile;
  File config;
  File credentials;
  /// The section that the profile's `services` names.
  Section services;

 private:
  void read_files();

  Section variables_;
};

}  // namespace mstore::remote::s3
