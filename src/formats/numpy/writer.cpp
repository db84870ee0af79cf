#include <zlib.h>

#include <map>

#include "base/report.hpp"
#include "formats/foreign_source.hpp"
#include "formats/io/byte_cursor.hpp"
#include "formats/io/output.hpp"
#include "formats/numpy/array_header.hpp"
#include "formats/numpy/numpy.hpp"
#include "formats/numpy/odd_arrays.hpp"
#include "formats/zip/archive.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

/// A model's tensors, and the other values that were arrays in NumPy's files.
class ArrayList {
 public:
  /// Warns of all that NumPy's files have no place for.
  ArrayList(std::string_view format, const Model& model) {
    const Dict metadata = model.metadata();
    const Value* types = metadata.find(std::string(npy::string_types_key));
    if (types != nullptr && types->get_if<Dict>() != nullptr) {
      for (const Member& member : types->as<Dict>().members) {
        if (const auto* descr = member.value.get_if<std::string>())
          string_types_[key_text(member.key)] = *descr;
      }
    }
    arrays_ = flatten_for(format, as_arrays(tree_to_write(model)));
    warn_dropped(format, "metadata", exported_keys(metadata));
    warn_dropped(format, "attached files", model.file_names());
    std::vector<std::string> records;
    for (const NamedTensor& array : arrays_) {
      if (array.tensor.dtype() == DType::bfloat16) records.push_back(array.name);
    }
    if (!records.empty())
      report_warning(cat("NumPy has no bfloat16; written as records of one uint16: ", quote_some(records)));
  }

  const std::vector<NamedTensor>& arrays() const { return arrays_; }

  std::string header_of(const NamedTensor& array, const std::string& path) const {
    if (const auto found = headers_.find(array.name); found != headers_.end()) return found->second;
    if (std::optional<std::string> header = npy::header_for(array.tensor)) return std::move(*header);
    throw UnsupportedError(cat("cannot write ", quote(path), ": NumPy cannot hold the ",
                               info(array.tensor.dtype()).name, " tensor ", quote(array.name),
                               "; export to .mstore or .safetensors instead"));
  }

 private:
  Value as_arrays(const Value& tree) {
    Dict arrays;
    if (const auto* dict = tree.get_if<Dict>()) {
      arrays.state_metadata = dict->state_metadata;
      for (const Member& member : dict->members) {
        if (!add_sparse(arrays, key_text(member.key) + "/", member.value))
          arrays.append(member.key, as_array(key_text(member.key), member.value));
      }
    } else if (!add_sparse(arrays, "", tree)) {
      return as_array("", tree);
    }
    return arrays;
  }

  /// The bytes of an array that is not of numbers, and any other value as it is.
  Value as_array(const std::string& name, const Value& value) {
    std::optional<npy::EncodedArray> array;
    if (const auto* composite = value.get_if<Composite>();
        composite != nullptr && composite->kind == npy::opaque_kind) {
      array = npy::encode_opaque(*composite);
    } else if (const auto type = string_types_.find(name); type != string_types_.end()) {
      array = npy::encode_strings(value, type->second);
    }
    if (!array) return value;
    headers_[name] = npy::header_text(array->fields);
    return array->bytes;
  }

  /// As SciPy and MXNet lay one out. False if it is not one.
  bool add_sparse(Dict& arrays, const std::string& prefix, const Value& value) {
    const auto* sparse = value.get_if<Composite>();
    if (sparse == nullptr || (sparse->kind != "mxnet.csr" && sparse->kind != "mxnet.row_sparse"))
      return false;
    const Value* shape = sparse->attrs.find("shape");
    const std::vector<Value>* lengths = shape != nullptr ? items_of(*shape) : nullptr;
    if (lengths == nullptr) return false;
    std::string packed;
    for (const Value& length : *lengths) {
      if (length.get_if<std::int64_t>() == nullptr) return false;
      append_number(packed, length.as<std::int64_t>());
    }
    for (const Member& part : sparse->parts.members) arrays.append(prefix + key_text(part.key), part.value);
    arrays.append(prefix + "shape",
                  TensorView(buffer_holding(packed), 0, DType::int64, {std::ssize(*lengths)}));
    string_types_[prefix + "format"] = "'|S1'";
    arrays.append(prefix + "format",
                  as_array(prefix + "format", Bytes(sparse->kind.substr(sparse->kind.find('.') + 1))));
    return true;
  }

  std::map<std::string, std::string> string_types_;
  /// Of the arrays that are not of numbers, by name.
  std::map<std::string, std::string> headers_;
  std::vector<NamedTensor> arrays_;
};

/// Writes a stored archive. Every record is zip64, so that size never changes the path taken.
class ArrayArchive {
 public:
  explicit ArrayArchive(const std::string& path) : out_(path) {}

  void expect(std::uint64_t bytes) { out_.expect(bytes); }

  void add(const std::string& name, const std::string& header, const TensorView& tensor) {
    const std::uint64_t offset = out_.size();
    const std::uint64_t size = header.size() + tensor.nbytes();
    constexpr std::uint16_t utf8_name = 1 << 11;
    constexpr std::uint16_t stored = 0;
    constexpr std::uint32_t first_of_1980 = 0x0021'0000;
    const std::string common = fields(zip64_version, utf8_name, stored, first_of_1980, crc_of(header, tensor),
                                      UINT32_MAX, UINT32_MAX, static_cast<std::uint16_t>(name.size()));

    // An extra field that readers ignore aligns the elements, so that they can be used in place.
    constexpr std::uint16_t padding_id = 0xd935;
    const std::uint64_t unpadded = offset + 30 + name.size() + 24;
    const auto padding = static_cast<std::uint16_t>(round_up(unpadded + 2, 64) - unpadded);
    const std::string extra =
        fields(zip64_id, std::uint16_t{16}, size, size, padding_id, padding, std::uint16_t{64}) +
        std::string(padding - 2U, '\0');
    out_.write(cat(zip::signature::local, common, fields(static_cast<std::uint16_t>(extra.size())), name,
                   extra, header));
    out_.write(tensor);

    directory_ += cat(zip::signature::central, fields(zip64_version), common, fields(std::uint16_t{28}),
                      std::string(10, '\0'), fields(UINT32_MAX), name,
                      fields(zip64_id, std::uint16_t{24}, size, size, offset));
    ++count_;
  }

  void publish() {
    const std::uint64_t offset = out_.size();
    const std::uint64_t size = directory_.size();
    out_.write(directory_);
    // NumPy knows an empty archive only by an end record at its very start.
    if (count_ > 0) {
      out_.write(cat(zip::signature::end64, fields(std::uint64_t{44}, zip64_version, zip64_version,
                                                   std::uint64_t{0}, count_, count_, size, offset)));
      out_.write(cat(zip::signature::locator64, fields(std::uint32_t{0}, offset + size, std::uint32_t{1})));
    }
    out_.write(cat(zip::signature::end, std::string(4, '\0'), std::string(12, count_ > 0 ? '\xff' : '\0'),
                   std::string(2, '\0')));
    out_.publish();
  }

 private:
  static constexpr std::uint16_t zip64_version = 45;
  static constexpr std::uint16_t zip64_id = 1;

  template <typename... Numbers>
  static std::string fields(Numbers... numbers) {
    std::string bytes;
    (append_number(bytes, numbers), ...);
    return bytes;
  }

  static std::uint32_t crc_of(const std::string& header, const TensorView& tensor) {
    uLong crc = crc32_z(0, reinterpret_cast<const Bytef*>(header.data()), header.size());
    std::vector<std::byte> scratch(std::min<std::uint64_t>(tensor.nbytes(), 1 << 20));
    for (std::uint64_t offset = 0; offset < tensor.nbytes(); offset += scratch.size()) {
      scratch.resize(std::min(scratch.size(), tensor.nbytes() - offset));
      tensor.read(offset, scratch);
      crc = crc32_z(crc, reinterpret_cast<const Bytef*>(scratch.data()), scratch.size());
    }
    return static_cast<std::uint32_t>(crc);
  }

  OutputFile out_;
  std::string directory_;
  std::uint64_t count_ = 0;
};

}  // namespace

std::vector<std::string> npy::write(const Model& model, const std::string& path) {
  const auto refuse = [&](std::size_t count) {
    throw UnsupportedError(cat("cannot write ", quote(path),
                               ": a .npy file holds one array, and the model has ", count,
                               "; export to .npz instead"));
  };
  if (model.size() > 1) refuse(model.size());
  const ArrayList list("a .npy file", model);
  if (list.arrays().size() != 1) refuse(list.arrays().size());
  const NamedTensor& array = list.arrays()[0];
  if (!array.name.empty()) warn_dropped("a .npy file", "its array's name", {array.name});
  const std::string header = list.header_of(array, path);
  OutputFile out(path);
  out.write(header);
  out.expect(array.tensor.nbytes());
  out.write(array.tensor);
  out.publish();
  return {path};
}

std::vector<std::string> npz::write(const Model& model, const std::string& path) {
  const ArrayList list("a .npz file", model);
  const std::vector<NamedTensor>& arrays = list.arrays();
  std::vector<std::string> headers;
  std::uint64_t total = 0;
  for (const NamedTensor& array : arrays) {
    if (array.name.size() + 4 > UINT16_MAX || array.name.find('\0') != std::string::npos) {
      throw UnsupportedError(cat("cannot write ", quote(path), ": a zip member cannot be named ",
                                 quote(array.name), "; export to .mstore instead"));
    }
    headers.push_back(list.header_of(array, path));
    add_saturating(total, array.tensor.nbytes());
  }
  ArrayArchive archive(path);
  archive.expect(total);
  for (std::size_t i = 0; i < arrays.size(); ++i)
    archive.add(arrays[i].name + ".npy", headers[i], arrays[i].tensor);
  archive.publish();
  return {path};
}

}  // namespace mstore
