#include <zlib.h>

#include "base/report.hpp"
#include "formats/io/byte_cursor.hpp"
#include "formats/io/output.hpp"
#include "formats/numpy/array_header.hpp"
#include "formats/numpy/numpy.hpp"
#include "formats/zip/archive.hpp"

namespace mstore {
namespace {

/// Warns of all that NumPy's files have no place for.
std::vector<NamedTensor> arrays_for(std::string_view format, const Model& model) {
  std::vector<NamedTensor> arrays = flatten_for(format, model.tree());
  std::vector<std::string> records;
  warn_dropped(format, "metadata", exported_keys(model.metadata()));
  warn_dropped(format, "attached files", model.file_names());
  for (const NamedTensor& array : arrays) {
    if (array.tensor.dtype() == DType::bfloat16) records.push_back(array.name);
  }
  if (!records.empty())
    report_warning(cat("NumPy has no bfloat16; written as records of one uint16: ", quote_some(records)));
  return arrays;
}

std::string array_header(const NamedTensor& array, const std::string& path) {
  if (std::optional<std::string> header = npy::header_for(array.tensor)) return std::move(*header);
  throw UnsupportedError(cat("cannot write ", quote(path), ": NumPy cannot hold the ",
                             info(array.tensor.dtype()).name, " tensor ", quote(array.name),
                             "; export to .mstore or .safetensors instead"));
}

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
  if (model.size() != 1) {
    throw UnsupportedError(cat("cannot write ", quote(path),
                               ": a .npy file holds one array, and the model has ", model.size(),
                               "; export to .npz instead"));
  }
  const NamedTensor array = arrays_for("a .npy file", model)[0];
  if (!array.name.empty()) warn_dropped("a .npy file", "its array's name", {array.name});
  const std::string header = array_header(array, path);
  OutputFile out(path);
  out.write(header);
  out.expect(array.tensor.nbytes());
  out.write(array.tensor);
  out.publish();
  return {path};
}

std::vector<std::string> npz::write(const Model& model, const std::string& path) {
  const std::vector<NamedTensor> arrays = arrays_for("a .npz file", model);
  std::vector<std::string> headers;
  std::uint64_t total = 0;
  for (const NamedTensor& array : arrays) {
    if (array.name.size() + 4 > UINT16_MAX || array.name.find('\0') != std::string::npos) {
      throw UnsupportedError(cat("cannot write ", quote(path), ": a zip member cannot be named ",
                                 quote(array.name), "; export to .mstore instead"));
    }
    headers.push_back(array_header(array, path));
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
