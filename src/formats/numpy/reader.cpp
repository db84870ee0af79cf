#include <map>

#include "base/report.hpp"
#include "formats/io/byte_cursor.hpp"
#include "formats/numpy/array_header.hpp"
#include "formats/numpy/numpy.hpp"
#include "formats/zip/input.hpp"
#include "tensor/layout.hpp"
#include "tensor/numbers.hpp"

namespace mstore::npy {

bool recognise(Stretch bytes) {
  return bytes.starts_with(magic);
}

Contents read(const InputFile& input, Inputs& /*inputs*/) {
  const std::uint64_t start = data_offset(input.bytes().head(preamble_size));
  const ArrayHeader header = parse_header(input.bytes().head(start));
  const Stretch elements = input.bytes().substr(start);
  const std::uint64_t size = checked_nbytes(header.dtype, header.shape).value_or(UINT64_MAX);
  if (size < elements.size() && recognise(elements.substr(size)))
    throw Unholdable("it holds several arrays, one after another; save them together with numpy.savez");
  return {"npy", header.view(input.buffer(elements), 0), {}};
}

}  // namespace mstore::npy

namespace mstore::npz {
namespace {

constexpr std::string_view member_suffix = ".npy";

/// The elements of a deflated array in C order.
class DeflatedElements final : public ByteReader {
 public:
  DeflatedElements(std::shared_ptr<const ByteReader> member, std::uint64_t start,
                   const npy::ArrayHeader& header)
      : member_(std::move(member)), start_(start), dtype_(header.dtype), swap_(header.big_endian) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    member_->read(start_ + offset, out);
    apply({.swap_bytes = swap_}, dtype_, out);
  }

 private:
  std::shared_ptr<const ByteReader> member_;
  std::uint64_t start_;
  DType dtype_;
  bool swap_;
};

TensorView read_member(zip::Input& archive, const zip::Entry& entry) try {
  const std::uint64_t start = npy::data_offset(archive.head(entry, npy::preamble_size));
  const npy::ArrayHeader header = npy::parse_header(archive.head(entry, start));
  header.check_size(entry.size - start);
  if (!entry.deflated || header.fortran_order) return header.view(archive.buffer(entry), start);
  return TensorView::deferred(header.dtype, header.shape,
                              std::make_shared<DeflatedElements>(archive.reader(entry), start, header));
} catch (const Malformed& cause) {
  throw Malformed("in ", quote(entry.name), ", ", cause.what());
} catch (const Unholdable& cause) {
  throw Unholdable("in ", quote(entry.name), ", ", cause.what());
}

/// The members of one folder of the archive, by their names within it.
using MemberFolder = std::map<std::string_view, const zip::Entry*>;

bool is_sparse(const MemberFolder& folder) {
  return folder.size() == (folder.contains("indptr.npy") ? 5U : 4U) && folder.contains("data.npy") &&
         folder.contains("indices.npy") && folder.contains("shape.npy") && folder.contains("format.npy");
}

List sparse_shape(const TensorView& tensor) {
  if ((tensor.dtype() != DType::int64 && tensor.dtype() != DType::int32) || tensor.size() > 64)
    throw Malformed("a sparse array's shape is not a short list of integers");
  const TensorView lengths = tensor.clone();
  List shape;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    shape.items.emplace_back(lengths.dtype() == DType::int64 ? lengths.span<const std::int64_t>()[i]
                                                             : lengths.span<const std::int32_t>()[i]);
  }
  return shape;
}

Composite read_sparse(zip::Input& archive, const MemberFolder& folder) {
  // MXNet writes a malformed header here, so only its length is used.
  const zip::Entry& entry = *folder.at("format.npy");
  const std::uint64_t start = npy::data_offset(archive.head(entry, npy::preamble_size));
  const std::string bytes = archive.head(entry, start + 64);
  std::string format(ByteCursor(Stretch(bytes), "a sparse array's format", start).rest().read());
  std::erase(format, '\0');
  const bool compressed = folder.contains("indptr.npy");
  if (format != (compressed ? "csr" : "row_sparse")) {
    throw Unholdable(quote(entry.name), " gives the sparse format ", quote(format),
                     ", and mstore reads only csr and row_sparse; convert the array to one of them");
  }
  Composite sparse{"mxnet." + format};
  for (const std::string part : {"data", "indices", "indptr"}) {
    const auto found = folder.find(cat(part, member_suffix));
    if (found != folder.end()) sparse.parts.append(part, read_member(archive, *found->second));
  }
  // No tensor lies in it, so nothing else would check it.
  archive.checked_buffer(*folder.at("shape.npy"));
  sparse.attrs.append("shape", sparse_shape(read_member(archive, *folder.at("shape.npy"))));
  return sparse;
}

}  // namespace

bool recognise(Stretch bytes) {
  return bytes.starts_with(zip::signature::end) || zip::holds(bytes, member_suffix);
}

Contents read(const InputFile& input, Inputs& inputs) {
  zip::Input archive(input, inputs);
  const auto folder_of = [](const zip::Entry& entry) {
    return entry.name.substr(0, entry.name.rfind('/') + 1);
  };
  std::map<std::string_view, MemberFolder> folders;
  std::vector<std::string> others;
  for (const zip::Entry& entry : archive.entries()) {
    if (entry.name.ends_with(member_suffix)) {
      folders[folder_of(entry)][entry.name.substr(folder_of(entry).size())] = &entry;
    } else {
      others.emplace_back(entry.name);
    }
  }
  if (!others.empty())
    report_warning(cat("skipped in ", quote(input.path()), ", not being arrays: ", quote_some(others)));

  const auto contents_of = [&](Value whole) {
    return Contents{"npz", std::move(whole), {}, archive.checksummed()};
  };
  Dict tree;
  for (const zip::Entry& entry : archive.entries()) {
    if (!entry.name.ends_with(member_suffix)) continue;
    const std::string_view prefix = folder_of(entry);
    const MemberFolder& folder = folders.at(prefix);
    if (!is_sparse(folder)) {
      tree.append(std::string(entry.name.substr(0, entry.name.size() - member_suffix.size())),
                  read_member(archive, entry));
    } else if (&entry == folder.at("data.npy")) {
      if (prefix.size() <= 1 && folders.size() == 1) return contents_of(read_sparse(archive, folder));
      tree.append(std::string(prefix.substr(0, prefix.size() - 1)), read_sparse(archive, folder));
    }
  }
  return contents_of(std::move(tree));
}

}  // namespace mstore::npz
