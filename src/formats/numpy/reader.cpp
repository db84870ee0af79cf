#include <map>

#include "base/report.hpp"
#include "formats/io/byte_cursor.hpp"
#include "formats/numpy/array_header.hpp"
#include "formats/numpy/numpy.hpp"
#include "formats/numpy/odd_arrays.hpp"
#include "formats/zip/input.hpp"
#include "tensor/layout.hpp"
#include "tensor/numbers.hpp"

namespace mstore::npy {
namespace {

/// Reads arrays that are not of numbers, and notes what an export needs in order to write them again.
class OddArrayReader {
 public:
  /// `bytes` is a vector of all that follows the header.
  Value read(const std::string& name, const HeaderFields& fields, const TensorView& bytes) {
    const std::uint64_t size = odd_array_size(fields);
    if (size != bytes.nbytes()) {
      throw Malformed("an array has ", bytes.nbytes(), " bytes, and ", printable(fields.descr),
                      shape_text(fields.shape), " takes ", size);
    }
    if (fits_lists(fields) &&
        (listed_bytes_ += size + 64 * element_count(fields.shape)) <= most_listed_in_all) {
      std::string elements(size, '\0');
      bytes.read(0, std::as_writable_bytes(std::span(elements)));
      if (std::optional<Value> strings = decode_strings(fields, elements)) {
        types_.append(name, fields.descr);
        return std::move(*strings);
      }
    }
    return opaque_array(fields, bytes);
  }

  Attachments attachments() const {
    return types_.members.empty() ? Attachments()
                                  : Attachments{{{std::string(string_types_key), types_}}, {}};
  }

 private:
  /// Deflated strings can be far larger than their file.
  static constexpr std::uint64_t most_listed_in_all = 128 << 20;

  Dict types_;
  std::uint64_t listed_bytes_ = 0;
};

}  // namespace

bool recognise(Stretch bytes) {
  return bytes.starts_with(magic);
}

Contents read(const InputFile& input, Inputs& /*inputs*/) {
  const std::uint64_t start = data_offset(input.bytes().head(preamble_size));
  const HeaderFields fields = parse_fields(input.bytes().head(start));
  const std::optional<ArrayHeader> header = numeric_header(fields);
  const Stretch elements = input.bytes().substr(start);
  const std::uint64_t size =
      header ? checked_nbytes(header->dtype, header->shape).value_or(UINT64_MAX) : odd_array_size(fields);
  if (size < elements.size() && recognise(elements.substr(size)))
    throw Unholdable("it holds several arrays, one after another; save them together with numpy.savez");
  if (header) return {"npy", header->view(input.buffer(elements), 0), {}};
  OddArrayReader odd;
  const Dims length = {static_cast<std::int64_t>(elements.size())};
  Value array = odd.read("", fields, TensorView(input.buffer(elements), 0, DType::uint8, length));
  return {"npy", std::move(array), odd.attachments()};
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

/// The members of one folder of the archive, by their names within it.
using MemberFolder = std::map<std::string_view, const zip::Entry*>;

std::string_view folder_of(const zip::Entry& entry) {
  return entry.name.substr(0, entry.name.rfind('/') + 1);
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

class ArchiveReader {
 public:
  ArchiveReader(const InputFile& input, Inputs& inputs) : input_(input), archive_(input, inputs) {}

  Contents run() {
    std::map<std::string_view, MemberFolder> folders;
    std::vector<std::string> others;
    for (const zip::Entry& entry : archive_.entries()) {
      if (entry.name.ends_with(member_suffix)) {
        folders[folder_of(entry)][entry.name.substr(folder_of(entry).size())] = &entry;
      } else {
        others.emplace_back(entry.name);
      }
    }
    if (!others.empty())
      report_warning(cat("skipped in ", quote(input_.path()), ", not being arrays: ", quote_some(others)));
    std::map<std::string_view, Composite> sparse;
    for (const auto& [prefix, folder] : folders) {
      if (std::optional<Composite> matrix = read_sparse(folder)) sparse[prefix] = std::move(*matrix);
    }
    if (folders.size() == 1 && sparse.size() == 1 && sparse.begin()->first.size() <= 1)
      return contents_of(std::move(sparse.begin()->second));

    Dict tree;
    for (const zip::Entry& entry : archive_.entries()) {
      if (!entry.name.ends_with(member_suffix)) continue;
      const std::string_view prefix = folder_of(entry);
      if (!sparse.contains(prefix)) {
        add_member(tree, entry);
      } else if (&entry == folders.at(prefix).at("data.npy")) {
        tree.append(std::string(prefix.substr(0, prefix.size() - 1)), std::move(sparse[prefix]));
      }
    }
    if (!unread_.empty() && tree.members.empty()) throw Unholdable(first_cause_);
    if (!unread_.empty())
      report_warning(cat("skipped in ", quote(input_.path()), ": ", quote_some(unread_), "; ", first_cause_));
    return contents_of(std::move(tree));
  }

 private:
  Contents contents_of(Value tree) const {
    return {"npz", std::move(tree), odd_.attachments(), archive_.checksummed()};
  }

  void add_member(Dict& tree, const zip::Entry& entry) {
    const std::string name(entry.name.substr(0, entry.name.size() - member_suffix.size()));
    try {
      tree.append(name, read_member(name, entry));
    } catch (const Unholdable& cause) {
      if (unread_.empty()) first_cause_ = cause.what();
      unread_.push_back(name);
    }
  }

  std::pair<npy::HeaderFields, std::uint64_t> header_of(const zip::Entry& entry) const {
    const std::uint64_t start = npy::data_offset(archive_.head(entry, npy::preamble_size));
    return {npy::parse_fields(archive_.head(entry, start)), start};
  }

  TensorView deflated(const zip::Entry& entry, std::uint64_t start, const npy::ArrayHeader& header) const {
    return TensorView::deferred(header.dtype, header.shape,
                                std::make_shared<DeflatedElements>(archive_.reader(entry), start, header));
  }

  Value read_member(const std::string& name, const zip::Entry& entry) try {
    const auto [fields, start] = header_of(entry);
    if (const std::optional<npy::ArrayHeader> header = npy::numeric_header(fields)) {
      header->check_size(entry.size - start);
      return entry.deflated && !header->fortran_order ? deflated(entry, start, *header)
                                                      : header->view(archive_.buffer(entry), start);
    }
    // Strings become values, so no later check of the tensors would reach their CRC.
    if (npy::fits_lists(fields) && !entry.deflated) archive_.checked_buffer(entry);
    const npy::ArrayHeader bytes{.dtype = DType::uint8,
                                 .shape = {static_cast<std::int64_t>(entry.size - start)}};
    bytes.check_size(entry.size - start);
    return odd_.read(
        name, fields,
        entry.deflated ? deflated(entry, start, bytes) : bytes.view(archive_.buffer(entry), start));
  } catch (const Malformed& cause) {
    throw Malformed("in ", quote(entry.name), ", ", cause.what());
  } catch (const Unholdable& cause) {
    throw Unholdable("in ", quote(entry.name), ", ", cause.what());
  }

  /// Empty unless it is one of MXNet's two kinds. SciPy's other layouts stay the arrays that they are.
  std::optional<Composite> read_sparse(const MemberFolder& folder) {
    const bool compressed = folder.contains("indptr.npy");
    if (folder.size() != (compressed ? 5U : 4U)) return {};
    for (const char* name : {"data.npy", "indices.npy", "shape.npy", "format.npy"}) {
      if (!folder.contains(name)) return {};
    }
    if (!std::ranges::all_of(folder, [](const auto& member) { return member.second->readable; })) return {};
    // MXNet writes a malformed header here, so only its length is used.
    const zip::Entry& entry = *folder.at("format.npy");
    const std::uint64_t start = npy::data_offset(archive_.head(entry, npy::preamble_size));
    const std::string bytes = archive_.head(entry, start + 64);
    std::string format(ByteCursor(Stretch(bytes), "a sparse array's format", start).rest().read());
    std::erase(format, '\0');
    if (format != (compressed ? "csr" : "row_sparse")) return {};
    for (const auto& [name, member] : folder) {
      if (member != &entry && !npy::numeric_header(header_of(*member).first)) return {};
    }
    Composite sparse{"mxnet." + format};
    for (const std::string part : {"data", "indices", "indptr"}) {
      const auto found = folder.find(cat(part, member_suffix));
      if (found != folder.end()) sparse.parts.append(part, read_member(part, *found->second));
    }
    // No tensor lies in it, so nothing else would check it.
    archive_.checked_buffer(*folder.at("shape.npy"));
    sparse.attrs.append("shape",
                        sparse_shape(read_member("shape", *folder.at("shape.npy")).as<TensorView>()));
    return sparse;
  }

  const InputFile& input_;
  zip::Input archive_;
  npy::OddArrayReader odd_;
  std::vector<std::string> unread_;
  std::string first_cause_;
};

}  // namespace

bool recognise(Stretch bytes) {
  return bytes.starts_with(zip::signature::end) || zip::holds(bytes, member_suffix);
}

Contents read(const InputFile& input, Inputs& inputs) {
  return ArchiveReader(input, inputs).run();
}

}  // namespace mstore::npz
