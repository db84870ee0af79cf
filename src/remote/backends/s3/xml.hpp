#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mstore::remote::s3 {

/// As much of XML as the service's answers use. Attributes are dropped, and a DTD is malformed.
struct Xml {
  /// Without a namespace's prefix.
  std::string name;
  std::string text;
  std::vector<Xml> children;

  /// Empty if it is malformed, cut short, over 16 deep or has over 100,000 elements.
  static std::optional<Xml> parse(std::string_view document);
  static std::string escape(std::string_view plain);

  /// Down through the first child of each name. Empty if there is none.
  std::string text_at(std::initializer_list<std::string_view> path) const;
};

}  // namespace mstore::remote::s3
