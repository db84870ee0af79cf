// Gives each input to the parsers of what servers and settings files say. Anything but an `mstore::Error` is
// a finding, as is a broken promise.

#include <cstdint>
#include <cstdlib>

#include "mstore/error.hpp"
#include "net/dates.hpp"
#include "net/url.hpp"
#include "remote/backends/s3/credential_chain.hpp"
#include "remote/backends/s3/fault.hpp"
#include "remote/backends/s3/listing.hpp"
#include "remote/backends/s3/program.hpp"
#include "remote/backends/web.hpp"

namespace mstore {
namespace {

namespace s3 = remote::s3;

void promise(bool kept) {
  if (!kept) std::abort();
}

template <typename Work>
void may_refuse(const Work& work) {
  try {
    work();
  } catch (const Error&) {
    // As it should, for most inputs.
  }
}

void as_xml(std::string_view text) {
  promise(s3::Fault::in(text).describe(400, {"secret"}).find('\x1b') == std::string::npos);
  promise(s3::Xml::parse("<a>" + s3::Xml::escape(text) + "</a>").value().text == text);
  may_refuse([&] {
    s3::Listing listing("packs/");
    for (const remote::Listed& object : listing.read(text).value_or(std::vector<remote::Listed>()))
      promise(object.key.starts_with("packs/") && object.key.rfind('/') == 5);
    if (listing.token().empty()) return;
    listing.read(text);
    promise(false);
  });
}

void as_url(std::string_view text) {
  promise(net::unescape(net::escape(text)) == text);
  net::unescape(text);
  net::without_secrets(text);
  for (const auto& url : {net::Url::parse(text), net::Url::parse("https://host/a/b")->resolve(text)}) {
    if (!url) continue;
    promise(url->text().find_first_of(std::string_view(" \r\n\\#\0", 6)) == std::string::npos);
    promise(net::Url::parse(url->text()).value().text() == url->text());
  }
}

}  // namespace
}  // namespace mstore

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace mstore;
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  as_xml(text);
  as_url(text);
  may_refuse([&] { s3::parse_settings_file(text, "config"); });
  may_refuse([&] { s3::parse_credentials(text); });
  s3::split_command(text);
  net::parse_http_date(text);
  net::parse_iso_date(text);
  if (const auto range = remote::ContentRange::parse(text)) promise(range->first <= range->last);
  return 0;
}
