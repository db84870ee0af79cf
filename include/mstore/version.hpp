#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "mstore/export.hpp"

namespace mstore {

/// The release of mstore that is running, such as "1.2.0".
MSTORE_API std::string_view library_version();

/// One commit of a model under a name, as it stood when it was looked up. A plain value.
struct Version {
  std::string name;
  /// Counts the name's commits from 1, and is never reused.
  std::uint64_t number = 0;
  /// 32 hexadecimal digits that name the content.
  std::string id;
  std::vector<std::string> tags;
  std::chrono::system_clock::time_point created;
  /// Bytes of tensors and files that the store did not hold before this commit.
  std::uint64_t bytes_added = 0;

  std::string ref() const { return name + ":v" + std::to_string(number); }
};

/// `NAME` (the newest), `NAME:TAG`, `NAME:vN`, `NAME@ID-PREFIX`, `NAME@sha256:SEAL`, or a `Version`, whose id
/// must match too.
class Ref {
 public:
  Ref(std::string text) : text_(std::move(text)) {}
  Ref(const char* text) : text_(text) {}
  Ref(const Version& version) : text_(version.ref() + "@" + version.id) {}

  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

}  // namespace mstore
