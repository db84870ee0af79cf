#include "model/description.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "mstore/limits.hpp"
#include "tree/names.hpp"

namespace mstore {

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

const fb::File& Description::find_file(std::string_view wanted) const {
  const auto found =
      std::ranges::equal_range(files, wanted, {}, [&](const fb::File& file) { return file_name(file); });
  if (found.empty()) throw NotFoundError(cat(subject(), " has no attached file ", quote(wanted)));
  return found.front();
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
