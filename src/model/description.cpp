#include "model/description.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "model/names.hpp"
#include "mstore/limits.hpp"

namespace mstore {
namespace {

auto entries_named(const Description& description, std::string_view name) {
  return std::ranges::equal_range(description.sorted, name, {},
                                  [&](std::uint32_t entry) { return description.name(entry); });
}

}  // namespace

std::uint8_t traits_bits(TensorTraits traits) {
  return static_cast<std::uint8_t>((traits.torch ? 1 : 0) | (traits.parameter ? 2 : 0) |
                                   (traits.requires_grad ? 4 : 0));
}

TensorTraits traits_from(std::uint8_t bits) {
  return {(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0};
}

std::string Description::subject() const {
  return quote(title.empty() ? origin : title);
}

void Description::damaged(const std::string& cause) const {
  throw CorruptError(
      cat(quote(origin), " is damaged: ", cause, "; restore it from a copy, or save the model again"));
}

std::string_view Description::text_at(std::uint64_t offset, std::uint64_t length) const {
  if (!fits(offset, length, text.size())) damaged("a string lies outside the manifest");
  return text.substr(offset, length);
}

const fb::Entry& Description::entry(std::uint64_t index) const {
  if (index >= entries.size()) damaged(cat("there is no entry ", index));
  return entries[index];
}

std::string_view Description::name(std::uint64_t index) const {
  const fb::Entry& found = entry(index);
  return text_at(found.name_offset(), found.name_length());
}

DType Description::dtype(std::uint64_t code) const {
  if (code >= dtypes().size()) {
    throw UnsupportedError(
        cat(quote(origin), " uses dtype number ", code, ", from a later mstore; upgrade to read it"));
  }
  return static_cast<DType>(code);
}

TensorRecord Description::tensor(std::uint64_t index) const {
  if (index >= tensors.size()) damaged(cat("there is no tensor ", index));
  const fb::Tensor& raw = tensors[index];
  const std::size_t rank = raw.rank();
  if (!fits(raw.dims(), 2 * rank, dims.size())) damaged(cat("tensor ", index, " has no shape"));
  const DType type = dtype(raw.dtype());
  const DimsView shape = dims.subspan(raw.dims(), rank);
  const DimsView strides = dims.subspan(raw.dims() + rank, rank);
  const DTypeInfo& about = mstore::info(type);
  if (raw.offset() % about.size() != 0 ||
      !view_fits(type, shape, strides, raw.offset(), storage(raw.storage()).size())) {
    damaged(cat("tensor ", index, " does not fit its storage"));
  }
  return {type,
          shape,
          strides,
          raw.offset(),
          element_count(shape) * about.bits / 8,
          raw.storage(),
          raw.first_entry(),
          raw.tied()};
}

const fb::Storage& Description::storage(std::uint64_t index) const {
  if (index >= storages.size()) damaged(cat("there is no storage ", index));
  const fb::Storage& found = storages[index];
  if (found.size() > limits::tensor_bytes || !fits(found.first_chunk(), chunk_count(found.size()), chunks)) {
    damaged(cat("storage ", index, " lacks chunks"));
  }
  return found;
}

std::string_view Description::file_name(const fb::File& file) const {
  const std::string_view found = text_at(file.name_offset(), file.name_length());
  if (!is_safe_relative_path(std::string(found))) damaged(cat("an attached file is named ", quote(found)));
  return found;
}

bool Description::contains(std::string_view wanted) const {
  return !entries_named(*this, wanted).empty();
}

std::uint32_t Description::find(std::string_view wanted) const {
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

const fb::File& Description::find_file(std::string_view wanted) const {
  const auto found =
      std::ranges::equal_range(files, wanted, {}, [&](const fb::File& file) { return file_name(file); });
  if (found.empty()) throw NotFoundError(cat(subject(), " has no attached file ", quote(wanted)));
  return found.front();
}

std::vector<std::string> Description::names() const {
  std::vector<std::string> all;
  all.reserve(entries.size());
  for (std::size_t i = 0; i < entries.size(); ++i) all.emplace_back(name(i));
  return all;
}

TensorInfo Description::info(std::uint32_t index) const {
  const TensorRecord record = tensor(entry(index).tensor());
  return {.name = std::string(name(index)),
          .dtype = record.dtype,
          .shape = {record.shape.begin(), record.shape.end()},
          .strides = {record.strides.begin(), record.strides.end()},
          .nbytes = record.nbytes,
          .storage = record.storage,
          .offset = record.offset,
          .tied_to = record.first_entry == index ? std::nullopt
                                                 : std::optional<std::string>(name(record.first_entry)),
          .compacted = storage(record.storage).tensors() > 1,
          .traits = traits_from(entry(index).traits())};
}

std::uint64_t Description::logical_bytes() const {
  std::uint64_t total = 0;
  for (const fb::Entry& leaf : entries) add_saturating(total, tensor(leaf.tensor()).nbytes);
  for (const fb::File& file : files) add_saturating(total, storage(file.storage()).size());
  return total;
}

std::vector<Damage> Description::name_damage(const std::map<std::uint32_t, std::string>& causes) const {
  std::vector<Damage> found;
  if (causes.empty()) return found;
  const auto note = [&](std::string_view what, std::uint32_t in_storage) {
    if (causes.contains(in_storage)) found.push_back({std::string(what), {}, causes.at(in_storage)});
  };
  for (std::size_t i = 0; i < entries.size(); ++i) note(name(i), tensor(entries[i].tensor()).storage);
  for (const fb::File& file : files) note(file_name(file), file.storage());
  return found;
}

}  // namespace mstore
