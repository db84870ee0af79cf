#include "remote/backends/s3/fault.hpp"

#include "base/text.hpp"
#include "net/url.hpp"

namespace mstore::remote::s3 {

Fault Fault::in(std::string_view body) {
  const Xml root = Xml::parse(body).value_or(Xml());
  if (root.name == "Error") return in(root);
  for (const Xml& child : root.children) {
    if (root.name == "ErrorResponse" && child.name == "Error") return in(child);
  }
  return {};
}

Fault Fault::in(const Xml& error) {
  Fault fault{error.text_at({"Code"}), error.text_at({"Message"}), error.text_at({"Region"})};
  if (fault.code.size() > 64 || net::escape(fault.code) != fault.code) fault.code.clear();
  return fault;
}

std::string Fault::describe(int status, std::initializer_list<std::string_view> secrets) const {
  std::string said = message;
  for (const std::string_view secret : secrets) {
    for (std::size_t at = 0; !secret.empty() && (at = said.find(secret, at)) != std::string::npos; at += 3)
      said.replace(at, secret.size(), "***");
  }
  // Longer than `quote` allows, since AWS ends with the permission that is lacking.
  if (said.size() > 500) said = said.substr(0, 500) + "...";
  return cat(status, code.empty() ? "" : " ", code, said.empty() ? "" : cat(" (\"", printable(said), "\")"));
}

}  // namespace mstore::remote::s3
