#include <algorithm>
#include <unordered_map>

#include "base/arithmetic.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/mxnet/params.hpp"
#include "formats/mxnet/sparse.hpp"
#include "mstore/limits.hpp"
#include "tensor/layout.hpp"

namespace mstore::mxnet {
namespace {

class ParamsReader {
 public:
  explicit ParamsReader(const InputFile& input) : input_(input) {}

  /// Without `keep` it only checks, in constant memory.
  ArrayList walk(bool keep) {
    at_ = 0;
    take(16, "the header");
    ArrayList list;
    const auto count = number<std::uint64_t>("the number of arrays");
    if (count > (input_.bytes().size() - at_) / 4)
      fail(16, cat("it declares ", count, " arrays, and has only ", input_.bytes().size(), " bytes"));
    if (count > limits::tensors) {
      throw UnsupportedError(
          cat(quote(input_.path()), " has ", count, " arrays, past the limit of ", limits::tensors));
    }
    for (index_ = 0; index_ < count; ++index_) {
      Value value = record(list.numpy_shapes, !keep);
      if (keep) list.arrays.push_back({"", std::move(value)});
    }
    const auto names = number<std::uint64_t>("the number of names");
    if (names != 0 && names != count) fail(at_ - 8, cat("it has ", count, " arrays and ", names, " names"));
    list.named = names == count;
    for (std::uint64_t i = 0; i < names; ++i) {
      const auto length = number<std::uint64_t>(cat("the length of name ", i));
      const std::string_view name = take(length, cat("name ", i)).read();
      if (length > limits::name_bytes || !is_utf8(std::string(name)))
        fail(at_ - length, cat("name ", i, " is not UTF-8 text of at most ", limits::name_bytes, " bytes"));
      if (keep) list.arrays[i].name = name;
    }
    if (at_ != input_.bytes().size()) fail(at_, cat(input_.bytes().size() - at_, " bytes follow the names"));
    return list;
  }

 private:
  [[noreturn]] void fail(std::uint64_t offset, const std::string& cause) const {
    input_.fail(cat("at offset ", offset, ", ", cause, "; it is damaged, so copy or download it again"));
  }
  std::string its(std::string_view part) const { return cat("the ", part, " of array ", index_); }

  Stretch take(std::uint64_t length, std::string_view what) {
    const Stretch bytes = input_.slice(at_, length, what);
    at_ += length;
    return bytes;
  }
  template <typename T>
  T number(std::string_view what) {
    return load_unaligned<T>(take(sizeof(T), what).read().data());
  }

  /// Follows a rank that has just been read.
  template <typename Length>
  Dims lengths(std::int64_t rank) {
    if (rank < 0 || rank > std::int64_t{limits::rank})
      fail(at_ - 4, cat(its("rank"), " is ", rank, ", outside 0 to ", limits::rank));
    Dims dims(static_cast<std::size_t>(rank));
    for (std::int64_t& length : dims) length = number<Length>(its("shape"));
    return dims;
  }
  Dims shape() { return lengths<std::int64_t>(number<std::int32_t>(its("rank"))); }

  /// Empty for a placeholder, whose record ends here.
  std::optional<Dims> logical_shape(std::uint32_t magic) {
    const bool unmarked = magic < record_v1 || magic > record_v3;
    const std::int64_t rank = unmarked ? std::int64_t{magic} : number<std::int32_t>(its("rank"));
    if (rank == (magic == record_v3 ? -1 : 0)) return {};
    Dims dims = unmarked ? lengths<std::uint32_t>(rank) : lengths<std::int64_t>(rank);
    if (magic == record_v3 && rank > 0 && std::ranges::min(dims) == -1) return {};
    return dims;
  }

  DType dtype() {
    const auto code = number<std::uint32_t>(its("dtype"));
    if (code >= dtype_codes.size()) fail(at_ - 4, cat(its("dtype"), " has the unknown code ", code));
    return dtype_codes.at(code);
  }

  TensorView elements(DType type, const Dims& dims) {
    const std::optional<std::uint64_t> size = checked_nbytes(type, dims);
    if (!size) fail(start_, cat(its("shape"), ", ", shape_text(dims), ", is negative or too large"));
    return {input_.buffer(take(*size, its("elements"))), 0, type, dims};
  }

  Value record(bool& numpy_shapes, bool check_indexes) {
    start_ = at_;
    const auto magic = number<std::uint32_t>(its("header"));
    numpy_shapes |= magic == record_v3;
    const auto storage =
        magic == record_v2 || magic == record_v3 ? number<std::uint32_t>(its("storage type")) : 0;
    if (storage > 2) fail(at_ - 4, cat(its("storage type"), " has the unknown code ", storage));
    Dims stored_shape = storage != 0 ? shape() : Dims();
    const std::optional<Dims> dims = logical_shape(magic);
    if (!dims) return {};
    take(8, its("device"));
    const DType type = dtype();
    if (storage == 0) return elements(type, *dims);

    // A storage type's code is also its number of index arrays.
    std::vector<std::pair<DType, Dims>> layouts(storage);
    for (auto& layout : layouts) layout = {dtype(), shape()};
    // MXNet may record this length before the values are computed, and takes it from the indexes on loading.
    if (!stored_shape.empty() && !layouts.back().second.empty()) stored_shape[0] = layouts.back().second[0];
    Sparse sparse{static_cast<StorageType>(storage), *dims, elements(type, stored_shape)};
    for (const auto& [index_type, index_shape] : layouts)
      sparse.indexes.push_back(elements(index_type, index_shape));
    try {
      if (check_indexes) sparse.check();
    } catch (const ArgumentError& error) {
      fail(start_, cat("sparse array ", index_, " is inconsistent: ", error.what()));
    }
    return sparse.composite();
  }

  const InputFile& input_;
  std::uint64_t at_ = 0;
  /// The array being read, and where its record begins.
  std::uint64_t index_ = 0;
  std::uint64_t start_ = 0;
};

Dict named_tree(std::vector<Array>& arrays, const std::string& path) {
  Dict tree;
  std::unordered_map<std::string_view, std::size_t> places;
  std::vector<std::string> overridden;
  for (Array& array : arrays) {
    const auto [place, fresh] = places.try_emplace(array.name, tree.members.size());
    if (fresh) {
      tree.append(array.name, std::move(array.value));
    } else if (Value& earlier = tree.members[place->second].value; earlier != array.value) {
      overridden.push_back(array.name);
      earlier = std::move(array.value);
    }
  }
  if (!overridden.empty()) {
    report_warning(cat(quote(path), " has different arrays under one name; as in MXNet, the last is kept: ",
                       quote_some(overridden)));
  }
  return tree;
}

}  // namespace

Contents read_params(const InputFile& input) {
  ParamsReader reader(input);
  // The names come last, so a damaged file could otherwise fill memory with arrays before it failed.
  reader.walk(false);
  ArrayList list = reader.walk(true);
  Contents contents{"mxnet", List()};
  if (list.numpy_shapes) contents.attachments.metadata.append(numpy_shapes_key, true);
  if (list.named) {
    contents.tree = named_tree(list.arrays, input.path());
  } else {
    for (Array& array : list.arrays) contents.tree.as<List>().items.push_back(std::move(array.value));
  }
  return contents;
}

}  // namespace mstore::mxnet
