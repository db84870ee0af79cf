#include "tree/tables.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore {
namespace {

auto entries_named(const TreeTables& tables, std::string_view name) {
  return std::ranges::equal_range(tables.sorted, name, {},
                                  [&](std::uint32_t entry) { return tables.name(entry); });
}

}  // namespace

std::uint8_t traits_bits(TensorTraits traits) {
  return static_cast<std::uint8_t>((traits.torch ? 1 : 0) | (traits.parameter ? 2 : 0) |
                                   (traits.requires_grad ? 4 : 0));
}

TensorTraits traits_from(std::uint8_t bits) {
  return {(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0};
}

std::string TreeTables::subject() const {
  return quote(title.empty() ? origin : title);
}

void TreeTables::damaged(const std::string& cause) const {
  throw CorruptError(
      cat(quote(origin), " is damaged: ", cause, "; restore it from a copy, or save the model again"));
}

std::string_view TreeTables::text_at(std::uint64_t offset, std::uint64_t length) const {
  if (!fits(offset, length, text.size())) damaged("a string lies outside the manifest");
  return text.substr(offset, length);
}

const fb::Entry& TreeTables::entry(std::uint64_t index) const {
  if (index >= entries.size()) damaged(cat("there is no entry ", index));
  return entries[index];
}

std::string_view TreeTables::name(std::uint64_t index) const {
  const fb::Entry& found = entry(index);
  return text_at(found.name_offset(), found.name_length());
}

DType TreeTables::dtype(std::uint64_t code) const {
  if (code >= dtypes().size()) {
    throw UnsupportedError(
        cat(quote(origin), " uses dtype number ", code, ", from a later mstore; upgrade to read it"));
  }
  return static_cast<DType>(code);
}

bool TreeTables::contains(std::string_view wanted) const {
  return !entries_named(*this, wanted).empty();
}

std::uint32_t TreeTables::find(std::string_view wanted) const {
  const auto found = entries_named(*this, wanted);
  if (found.empty()) {
    // Callers that probe for names must not pay for a search through a large model.
    const std::string hint = entries.size() <= 2000 ? suggestion(wanted, names()) : "";
    throw NotFoundError(cat(subject(), " has no tensor ", quote(wanted), hint));
  }
  if (found.size() > 1) {
    throw ConflictError(cat(quote(wanted), " is ambiguous in ", subject(), ": ", found.size(),
                            " paths give that name; load the tree instead"));
  }
  return found.front();
}

std::vector<std::string> TreeTables::names() const {
  std::vector<std::string> all;
  all.reserve(entries.size());
  for (std::size_t i = 0; i < entries.size(); ++i) all.emplace_back(name(i));
  return all;
}

}  // namespace mstore
