#include "mstore/model.hpp"

#include <algorithm>
#include <numeric>

#include "base/text.hpp"
#include "model/model_id.hpp"
#include "model/source.hpp"
#include "tensor/statistics.hpp"
#include "tree/decoder.hpp"
#include "tree/subtree.hpp"

namespace mstore {
namespace {

std::vector<std::uint32_t> storages_of(const Description& description, const Globs& select) {
  std::vector<std::uint32_t> storages;
  for (const std::uint32_t entry : select_entries(description, select)) {
    storages.push_back(description.tensor(description.entry(entry).tensor()).storage);
  }
  std::ranges::sort(storages);
  storages.erase(std::unique(storages.begin(), storages.end()), storages.end());
  return storages;
}

}  // namespace

std::string Model::id() const {
  return source_->id().hex();
}

std::string Model::format() const {
  return source_->format();
}

Dict Model::metadata() const {
  return decode_metadata(source_->description());
}

std::vector<std::string> Model::file_names() const {
  std::vector<std::string> names;
  for (const fb::File& file : source_->description().files)
    names.emplace_back(source_->description().file_name(file));
  return names;
}

std::uint64_t Model::file_size(std::string_view name) const {
  return source_->description().storage(source_->description().find_file(name).storage()).size();
}

Bytes Model::file(std::string_view name) const {
  std::string bytes(file_size(name), '\0');
  source_->data(source_->description().find_file(name).storage())
      .read(0, std::as_writable_bytes(std::span(bytes)));
  return Bytes(std::move(bytes));
}

std::optional<Graph> Model::graph() const {
  if (source_->description().graph.empty()) return {};
  return decode_graph(source_->description());
}

Attachments Model::attachments() const {
  Attachments all{metadata(), {}, graph()};
  for (const std::string& name : file_names()) all.files[name] = file(name);
  return all;
}

std::size_t Model::size() const {
  return source_->description().entries.size();
}

std::vector<std::string> Model::names() const {
  return source_->description().names();
}

bool Model::contains(std::string_view name) const {
  return source_->description().contains(name);
}

TensorView Model::get(std::string_view name) const {
  return source_->view(source_->description().find(name));
}

TensorView Model::rows(std::string_view name, std::int64_t begin, std::int64_t end) const {
  return source_->rows(source_->description().find(name), begin, end);
}

Value Model::tree(const Globs& select, const std::string& subtree) const {
  if (!subtree.empty()) {
    const Subtree part(source_->description(), subtree);
    return part.cut_from(tree(part.widen(select)));
  }
  if (source_->is_remote()) source_->fetch_entries(select_entries(source_->description(), select));
  if (source_->mode() == Mode::copy) source_->prepare(storages_of(source_->description(), select));
  return decode_tree(source_->description(), select,
                     [&](std::uint32_t entry) { return Value(source_->view(entry)); });
}

TensorInfo Model::info(std::string_view name) const {
  return source_->description().info(source_->description().find(name));
}

std::vector<TensorInfo> Model::infos(const Globs& select) const {
  std::vector<TensorInfo> all;
  for (const std::uint32_t entry : select_entries(source_->description(), select))
    all.push_back(source_->description().info(entry));
  return all;
}

Sizes Model::sizes() const {
  const Description& description = source_->description();
  Sizes sizes = source_->chunk_sizes();
  sizes.logical_bytes = description.logical_bytes();
  for (std::size_t i = 0; i < description.entries.size(); ++i) {
    const TensorRecord tensor = description.tensor(description.entries[i].tensor());
    if (tensor.first_entry != i) add_saturating(sizes.saved_by_ties, tensor.nbytes);
  }
  const std::uint64_t in_storages = sizes.stored_bytes + sizes.saved_by_equal_chunks + sizes.saved_by_zeros;
  sizes.saved_by_views = std::max(sizes.logical_bytes - sizes.saved_by_ties, in_storages) - in_storages;
  return sizes;
}

std::optional<FileRange> Model::locate(std::string_view name) const {
  const Description& description = source_->description();
  const TensorRecord tensor = description.tensor(description.entry(description.find(name)).tensor());
  if (tensor.nbytes == 0 || !is_contiguous(tensor.shape, tensor.strides)) return {};
  return source_->locate(tensor.storage, tensor.offset, tensor.nbytes);
}

TensorStats Model::stats(std::string_view name) const {
  return compute_stats(get(name));
}

VerifyReport Model::verify(const Globs& select) const {
  const Description& description = source_->description();
  std::vector<std::uint32_t> storages(description.storages.size());
  std::iota(storages.begin(), storages.end(), 0);
  const Source::Check check = source_->check(select.empty() ? storages : storages_of(description, select));
  VerifyReport report{description.name_damage(check.damaged), check.bytes};
  if (const auto digests = source_->digests(); digests && model_id(description, *digests) != source_->id()) {
    report.damaged.push_back(
        {"", {}, cat(quote(description.origin), " is damaged: its contents do not give its id")});
  }
  for (Damage& damage : report.damaged) {
    if (version_) damage.versions = {version_->ref()};
  }
  return report;
}

void Model::prefetch() const {
  source_->prefetch();
}

void Model::evict() const {
  source_->evict();
}

}  // namespace mstore
