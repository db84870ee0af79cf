#include "model/description_builder.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "model/arrangement.hpp"
#include "mstore/limits.hpp"
#include "tree/names.hpp"

namespace mstore {

DescriptionBuilder::DescriptionBuilder(const Attachments& attachments)
    : metadata_(encoder_.encode_metadata(attachments.metadata)), file_owners_(attachments.files) {
  if (attachments.graph) graph_.add(*attachments.graph);
  for (const auto& [name, bytes] : file_owners_) {
    attach(name, {bytes.view().size(), bytes_of(bytes.view()).data(), nullptr});
  }
}

void DescriptionBuilder::attach(const std::string& name, StorageData data) {
  if (!is_safe_relative_path(name) || !is_utf8(name) || name.size() > limits::name_bytes) {
    throw ArgumentError(cat("cannot attach a file named ", quote(name),
                            ": use a relative UTF-8 path with no empty, '.' or '..' part"));
  }
  const auto below = file_data_.lower_bound(name + "/");
  bool clashes = below != file_data_.end() && below->first.starts_with(name + "/");
  for (std::size_t end = name.find('/'); end != std::string::npos; end = name.find('/', end + 1)) {
    clashes |= file_data_.contains(name.substr(0, end));
  }
  if (clashes)
    throw ArgumentError(cat("cannot attach ", quote(name), ": one name would be both a file and a folder"));
  file_data_.emplace(name, std::move(data));
}

std::vector<StorageData> DescriptionBuilder::set_root(const Value& tree) {
  return add_tensors(encoder_.encode(tree, nullptr));
}

std::vector<StorageData> DescriptionBuilder::add_member(const std::string& name, const Value& value) {
  if (member_names_.contains(name)) throw ArgumentError(cat(quote(name), " has been added already"));
  if (encoder_.nodes.empty()) encoder_.encode(Dict(), nullptr);
  const Key key = name;
  const std::vector<const TensorView*> leaves = encoder_.encode(value, &key);
  member_names_.insert(name);
  encoder_.nodes[0].mutate_payload(member_names_.size());
  return add_tensors(leaves);
}

std::vector<StorageData> DescriptionBuilder::add_tensors(const std::vector<const TensorView*>& leaves) {
  Arrangement arrangement = arrange(leaves);
  const auto first_entry = static_cast<std::uint32_t>(encoder_.entries.size() - leaves.size());
  const auto first_tensor = static_cast<std::uint32_t>(tensors_.size());
  const auto first_storage = static_cast<std::uint32_t>(storages_.size());
  std::vector<std::uint32_t> tensor_counts(arrangement.storages.size());
  for (std::uint32_t leaf = 0; leaf < leaves.size(); ++leaf) {
    const std::uint32_t index = first_tensor + arrangement.tensor_of_leaf[leaf];
    encoder_.entries[first_entry + leaf].mutate_tensor(index);
    if (index < tensors_.size()) {
      tensors_[index].mutate_tied(true);
      continue;
    }
    const Arrangement::Tensor& tensor = arrangement.tensors[arrangement.tensor_of_leaf[leaf]];
    tensors_.emplace_back(tensor.offset, first_storage + tensor.storage,
                          add_dims(tensor.view->shape(), tensor.strides), first_entry + leaf,
                          static_cast<std::uint8_t>(tensor.view->dtype()),
                          static_cast<std::uint8_t>(tensor.view->rank()), false);
    ++tensor_counts[tensor.storage];
  }
  for (std::size_t i = 0; i < tensor_counts.size(); ++i)
    add_storage(arrangement.storages[i].size, tensor_counts[i]);
  return std::move(arrangement.storages);
}

std::uint32_t DescriptionBuilder::add_dims(const Dims& shape, const Dims* strides) {
  layout_ = shape;
  layout_.resize(2 * shape.size());
  std::int64_t step = 1;
  for (std::size_t i = shape.size(); i-- > 0;) {
    // Libraries disagree on the stride of a length of 1, and the id must not.
    layout_[shape.size() + i] = strides != nullptr && shape[i] > 1 ? (*strides)[i] : step;
    step *= std::max<std::int64_t>(shape[i], 1);
  }
  const auto [known, fresh] = known_dims_.try_emplace(layout_, static_cast<std::uint32_t>(dims_.size()));
  if (fresh) dims_.insert(dims_.end(), layout_.begin(), layout_.end());
  return known->second;
}

void DescriptionBuilder::add_storage(std::uint64_t size, std::uint32_t tensors) {
  storages_.emplace_back(size, static_cast<std::uint32_t>(chunks_), tensors);
  chunks_ += chunk_count(size);
  if (chunks_ > UINT32_MAX) throw UnsupportedError("the model is too large for one manifest; split it");
}

std::vector<StorageData> DescriptionBuilder::finish() {
  std::vector<StorageData> added = add_files();
  sort_names();
  return added;
}

std::vector<StorageData> DescriptionBuilder::add_files() {
  if (encoder_.nodes.empty()) encoder_.encode(Dict(), nullptr);
  std::vector<StorageData> added;
  for (const auto& [name, data] : file_data_) {
    files_.emplace_back(encoder_.add_text(name), static_cast<std::uint32_t>(name.size()),
                        static_cast<std::uint32_t>(storages_.size()));
    add_storage(data.size, 0);
    added.push_back(data);
  }
  return added;
}

void DescriptionBuilder::sort_names() {
  std::vector<std::pair<std::string_view, std::uint32_t>> names;
  names.reserve(encoder_.entries.size());
  for (const fb::Entry& entry : encoder_.entries) {
    names.emplace_back(std::string_view(encoder_.text).substr(entry.name_offset(), entry.name_length()),
                       names.size());
  }
  // Names come nearly in order, which suits a merge sort.
  std::ranges::stable_sort(names, {}, &decltype(names)::value_type::first);
  for (const auto& name : names) sorted_.push_back(name.second);
}

Description DescriptionBuilder::description() const {
  return {{encoder_.nodes, metadata_, encoder_.entries, sorted_, encoder_.text, "the model"},
          tensors_,
          dims_,
          storages_,
          files_,
          chunks_,
          graph_.tables()};
}

}  // namespace mstore
