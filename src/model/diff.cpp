#include <algorithm>
#include <unordered_map>

#include "base/text.hpp"
#include "model/source.hpp"
#include "tensor/numbers.hpp"
#include "tensor/statistics.hpp"
#include "tree/decoder.hpp"
#include "tree/names.hpp"
#include "tree/records.hpp"

namespace mstore {
namespace {

template <typename T>
using Named = std::vector<std::pair<std::string, T>>;

/// Pairs items by name, in order where a name repeats.
template <typename T, typename Same>
NameChanges compare(const Named<T>& before, const Named<T>& after, Same&& same) {
  std::unordered_map<std::string_view, std::vector<std::size_t>> unmatched;
  for (std::size_t i = before.size(); i-- > 0;) unmatched[before[i].first].push_back(i);
  std::vector<bool> matched(before.size());
  NameChanges changes;
  for (const auto& [name, item] : after) {
    std::vector<std::size_t>& candidates = unmatched[name];
    if (candidates.empty()) {
      changes.added.push_back(name);
      continue;
    }
    matched[candidates.back()] = true;
    if (!same(before[candidates.back()].second, item)) changes.changed.push_back(name);
    candidates.pop_back();
  }
  for (std::size_t i = 0; i < before.size(); ++i) {
    if (!matched[i]) changes.removed.push_back(before[i].first);
  }
  return changes;
}

Named<std::uint32_t> tensors_of(const Description& description) {
  Named<std::uint32_t> all;
  for (std::uint32_t i = 0; i < description.entries.size(); ++i) all.emplace_back(description.name(i), i);
  return all;
}

Named<std::uint32_t> files_of(const Description& description) {
  Named<std::uint32_t> all;
  for (const fb::File& file : description.files)
    all.emplace_back(description.file_name(file), file.storage());
  return all;
}

Named<Value> values_of(const Description& description) {
  Named<Value> all;
  Value placeholder = TensorView::zeros(DType::uint8, {0});
  const Value tree = decode_tree(description, {}, [&](std::uint32_t) { return placeholder; });
  for_each_leaf(tree, [&](const std::string& name, const Value& leaf) {
    if (leaf.get_if<TensorView>() == nullptr) all.emplace_back(name, leaf);
  });
  for_each_record(tree, RecordSearch::members, [&](const std::string& name, const Dict& record) {
    all.emplace_back(name, *record.state_metadata);
  });
  return all;
}

Named<Value> metadata_of(const Description& description) {
  Named<Value> all;
  for (Member& member : decode_metadata(description).members)
    all.emplace_back(key_text(member.key), std::move(member.value));
  return all;
}

/// The digests of the chunks that hold a range of a storage, if the format has them.
std::optional<std::span<const Digest>> digests_of(const Source& source, std::uint32_t storage,
                                                  std::uint64_t begin, std::uint64_t end) {
  const auto digests = source.digests();
  if (!digests) return {};
  const std::uint64_t first = begin / chunk_size;
  return digests->subspan(source.description().storage(storage).first_chunk() + first,
                          chunk_count(end) - first);
}

/// Empty if the manifests cannot tell: the layouts differ, or each changed chunk also holds other bytes.
std::optional<bool> same_by_digests(const Source& a, std::uint32_t a_entry, const Source& b,
                                    std::uint32_t b_entry) {
  const TensorRecord left = a.description().tensor(a.description().entry(a_entry).tensor());
  const TensorRecord right = b.description().tensor(b.description().entry(b_entry).tensor());
  if (left.dtype != right.dtype || !std::ranges::equal(left.shape, right.shape)) return false;
  if (left.offset != right.offset || !std::ranges::equal(left.strides, right.strides)) return {};
  const Extent extent = checked_extent(left.dtype, left.shape, left.strides).value_or(Extent());
  const std::uint64_t begin = left.offset - static_cast<std::uint64_t>(-extent.low);
  const std::uint64_t end = left.offset + static_cast<std::uint64_t>(extent.high);
  const auto x = digests_of(a, left.storage, begin, end);
  const auto y = digests_of(b, right.storage, begin, end);
  if (!x || !y) return {};
  if (std::ranges::equal(*x, *y)) return true;
  if (a.description().storage(left.storage).tensors() == 1 &&
      b.description().storage(right.storage).tensors() == 1)
    return false;
  for (std::uint64_t chunk = chunk_count(begin);
       is_contiguous(left.shape, left.strides) && chunk < end / chunk_size; ++chunk) {
    if ((*x)[chunk - begin / chunk_size] != (*y)[chunk - begin / chunk_size]) return false;
  }
  return {};
}

bool same_tensor(Source& a, std::uint32_t a_entry, Source& b, std::uint32_t b_entry) {
  const std::optional<bool> same = same_by_digests(a, a_entry, b, b_entry);
  return same ? *same : Value(a.view(a_entry)) == Value(b.view(b_entry));
}

/// All that the comparison will read of a remote's models, together.
void fetch_compared(Source& a, Source& b, bool sizes) {
  std::vector<std::uint32_t> left;
  std::vector<std::uint32_t> right;
  compare(tensors_of(a.description()), tensors_of(b.description()), [&](std::uint32_t x, std::uint32_t y) {
    const std::optional<bool> same = same_by_digests(a, x, b, y);
    if (same && (*same || !sizes)) return true;
    left.push_back(x);
    right.push_back(y);
    return true;
  });
  a.fetch_entries(left);
  b.fetch_entries(right);
}

bool same_file(const Source& a, std::uint32_t a_storage, const Source& b, std::uint32_t b_storage) {
  const std::uint64_t size = a.description().storage(a_storage).size();
  if (size != b.description().storage(b_storage).size()) return false;
  const auto x = digests_of(a, a_storage, 0, size);
  const auto y = digests_of(b, b_storage, 0, size);
  if (x && y) return std::ranges::equal(*x, *y);
  std::vector<std::byte> left(size);
  std::vector<std::byte> right(size);
  return text_of(a.data(a_storage).view(0, left)) == text_of(b.data(b_storage).view(0, right));
}

}  // namespace

DiffReport diff(const Model& a, const Model& b, bool sizes) {
  Source& left = *ModelAccess::source(a);
  Source& right = *ModelAccess::source(b);
  if (left.is_remote() || right.is_remote()) fetch_compared(left, right, sizes);
  DiffReport report;
  report.tensors = compare(tensors_of(left.description()), tensors_of(right.description()),
                           [&](std::uint32_t x, std::uint32_t y) {
                             if (same_tensor(left, x, right, y)) return true;
                             const TensorInfo before = left.description().info(x);
                             const TensorInfo after = right.description().info(y);
                             if (sizes && before.shape == after.shape &&
                                 component_count(before.dtype) == component_count(after.dtype)) {
                               report.sizes.push_back(measure_change(left.view(x), right.view(y)));
                               report.sizes.back().name = after.name;
                             }
                             return false;
                           });
  report.values = compare(values_of(left.description()), values_of(right.description()), std::equal_to());
  report.metadata =
      compare(metadata_of(left.description()), metadata_of(right.description()), std::equal_to());
  report.files = compare(files_of(left.description()), files_of(right.description()),
                         [&](std::uint32_t x, std::uint32_t y) { return same_file(left, x, right, y); });
  report.graph_changed = a.graph() != b.graph();
  report.identical = !report.graph_changed && report.tensors.empty() && report.values.empty() &&
                     report.metadata.empty() && report.files.empty() && left.id() == right.id();
  return report;
}

}  // namespace mstore
