#include "formats/mxnet/sparse.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "tensor/layout.hpp"
#include "tree/names.hpp"

namespace mstore::mxnet {
namespace {

const std::string& csr_kind = *new std::string("mxnet.csr");
const std::string& row_sparse_kind = *new std::string("mxnet.row_sparse");

/// Through a bounded buffer, since the elements may be unaligned.
template <typename Visit>
void for_each_index(const TensorView& indexes, Visit&& visit) {
  const DTypeInfo& type = info(indexes.dtype());
  const bool is_signed = type.kind == DTypeKind::signed_integer;
  if (indexes.rank() != 1 || (!is_signed && type.kind != DTypeKind::unsigned_integer))
    throw ArgumentError(
        cat("its indexes are ", type.name, shape_text(indexes.shape()), ", not a vector of integers"));
  std::vector<std::byte> block;
  for (std::uint64_t done = 0; done < indexes.nbytes(); done += block.size()) {
    block.resize(std::min<std::uint64_t>(indexes.nbytes() - done, 1 << 16));
    indexes.read(done, block);
    for (std::size_t at = 0; at < block.size(); at += type.size()) {
      const bool negative = is_signed && block[at + type.size() - 1] >= std::byte{0x80};
      std::int64_t index = negative ? -1 : 0;
      std::copy_n(&block[at], type.size(), reinterpret_cast<std::byte*>(&index));
      visit(index);
    }
  }
}

void check_below(const TensorView& indexes, std::int64_t limit, std::string_view what) {
  for_each_index(indexes, [&](std::int64_t index) {
    if (index < 0 || index >= limit)
      throw ArgumentError(cat("it names ", what, " ", index, ", and has ", limit));
  });
}

}  // namespace

bool is_sparse(const Value& value) {
  const auto* composite = value.get_if<Composite>();
  return composite != nullptr && (composite->kind == csr_kind || composite->kind == row_sparse_kind);
}

Sparse Sparse::from(const Composite& composite) {
  const auto part = [&](const std::string& name) {
    const Value* found = composite.parts.find(name);
    if (found == nullptr) throw ArgumentError(cat("it lacks the part ", quote(name)));
    return found->as<TensorView>();
  };
  const Value* shape = composite.attrs.find("shape");
  if (shape == nullptr || items_of(*shape) == nullptr) throw ArgumentError("it lacks the attribute 'shape'");
  Sparse sparse{composite.kind == csr_kind ? StorageType::csr : StorageType::row_sparse, {}, part("data")};
  for (const Value& length : *items_of(*shape)) sparse.shape.push_back(length.as<std::int64_t>());
  if (sparse.type == StorageType::csr) sparse.indexes.push_back(part("indptr"));
  sparse.indexes.push_back(part("indices"));
  return sparse;
}

Composite Sparse::composite() const {
  Composite made{type == StorageType::csr ? csr_kind : row_sparse_kind,
                 {{"data", values}, {"indices", indexes.back()}},
                 {{"shape", List{{shape.begin(), shape.end()}}}}};
  if (type == StorageType::csr) made.parts.append("indptr", indexes.front());
  return made;
}

void Sparse::check() const {
  const bool csr = type == StorageType::csr;
  if (shape.empty() || (csr && shape.size() != 2) || std::ranges::min(shape) < 0)
    throw ArgumentError(
        cat("a ", csr ? "csr" : "row_sparse", " array cannot have the shape ", shape_text(shape)));
  const auto stored = static_cast<std::int64_t>(indexes.back().size());
  Dims expected = csr ? Dims(1) : shape;
  expected[0] = stored;
  if (values.shape() != expected && (stored > 0 || values.size() > 0)) {
    throw ArgumentError(cat("its values have the shape ", shape_text(values.shape()),
                            ", and its indexes need ", shape_text(expected)));
  }
  check_below(indexes.back(), shape[csr ? 1 : 0], csr ? "column" : "row");
  // An array of zeros may have no row starts at all.
  if (!csr || (stored == 0 && indexes.front().size() == 0)) return;
  bool sound = indexes.front().size() == static_cast<std::uint64_t>(shape[0]) + 1;
  std::int64_t previous = -1;
  for_each_index(indexes.front(), [&](std::int64_t start) {
    sound &= previous < 0 ? start == 0 : start >= previous;
    previous = start;
  });
  if (!sound || previous != stored)
    throw ArgumentError(cat("its indptr must rise from 0 to ", stored, " over ", shape[0], " rows"));
}

}  // namespace mstore::mxnet
