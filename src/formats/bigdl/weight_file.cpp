#include "formats/bigdl/weight_file.hpp"

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/md5.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "tensor/memory.hpp"
#include "tensor/numbers.hpp"

namespace mstore::bigdl {
namespace {

constexpr std::string_view weight_magic{"\0\0\x0e\x89", 4};
constexpr std::int32_t text_code = 4;
constexpr std::int32_t byte_string_code = 8;
/// By type code, which is not that of the protobuf messages.
constexpr std::array<std::optional<DType>, 10> weight_types = {
    DType::float32, DType::float64, DType::uint16, DType::boolean, std::nullopt,
    DType::int32,   DType::int16,   DType::int64,  std::nullopt,   DType::int8};

std::string md5_of(Stretch bytes) {
  constexpr std::size_t step = 1 << 20;
  std::string scratch;
  Md5 hash;
  for (std::size_t done = 0; done < bytes.size(); done += step) {
    hash.add(bytes.substr(done, step).read_through(scratch));
    report_progress({"verifying", done, bytes.size()});
  }
  return hash.finish();
}

class WeightReader {
 public:
  explicit WeightReader(const InputFile& input) : input_(input) {}

  void read(Storages& storages) {
    take(weight_magic.size(), "its magic");
    for (std::uint64_t left = length("the number of storages", true); left > 0; --left) {
      const std::int32_t id = integer("a storage's id");
      if (!storages.emplace(id, storage()).second) damaged(cat("two storages have the id ", id));
    }
    const Stretch covered = input_.bytes().substr(0, position_);
    if (take(length("the checksum's length"), "its checksum").read() != md5_of(covered))
      damaged("it fails its MD5");
  }

 private:
  [[noreturn]] void damaged(const std::string& cause) const {
    input_.fail(cat(cause, "; it is damaged, so copy or save it again"));
  }

  Stretch take(std::uint64_t size, std::string_view what) {
    const Stretch part = input_.slice(position_, size, what);
    position_ += size;
    return part;
  }

  std::int32_t integer(std::string_view what) {
    std::uint32_t value = 0;
    for (const char byte : take(4, what).read()) value = value << 8 | static_cast<unsigned char>(byte);
    return static_cast<std::int32_t>(value);
  }

  std::uint64_t length(std::string_view what, bool of_items = false) {
    const std::int32_t value = integer(what);
    if (value < 0) damaged(cat(what, " is negative"));
    if (of_items && (items_ += static_cast<std::uint64_t>(value)) > most_items)
      throw UnsupportedError(
          cat(quote(input_.path()), " passes the limit of ", most_items, " storages and strings"));
    return static_cast<std::uint64_t>(value);
  }

  Storage storage() {
    const std::int32_t code = integer("a storage's type");
    if (code < 0 || code >= std::ssize(weight_types)) damaged(cat("a storage has the unknown type ", code));
    Storage made{weight_types.at(static_cast<std::size_t>(code))};
    const std::uint64_t count = length("a storage's length", code == text_code || code == byte_string_code);
    if (made.dtype) {
      const Stretch stored = take(count * info(*made.dtype).size(), "a storage");
      made.elements = allocate(stored.size(), true);
      input_.file()->read(input_.offset_of(stored.begin_address()), {made.elements.data, made.elements.size});
      apply({.swap_bytes = true}, *made.dtype, {made.elements.data, made.elements.size});
      return made;
    }
    for (std::uint64_t i = 0; i < count; ++i) {
      std::string item(take(length("a string's length"), "a string").read());
      made.strings.push_back(code == text_code ? Value(std::move(item)) : Value(Bytes(std::move(item))));
    }
    return made;
  }

  const InputFile& input_;
  std::uint64_t position_ = 0;
  std::uint64_t items_ = 0;
};

bool names_weight_file(const std::string& path) {
  try {
    if (!os::status(path).value_or(os::Status()).is_regular()) return false;
    std::string start(weight_magic.size(), '\0');
    os::File::open(path).read(0, std::as_writable_bytes(std::span(start)));
    return is_weight_file(Stretch(start));
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

bool is_weight_file(Stretch bytes) {
  return bytes.starts_with(weight_magic);
}

std::string find_weight_file(const InputFile& model) {
  const std::filesystem::path path = model.path();
  const std::filesystem::path folder = os::parent_of(path);
  const std::vector<std::string> names = os::list_directory(folder);
  std::vector<std::string> found;
  for (const bool same_stem : {true, false}) {
    for (const std::string& name : names) {
      const std::filesystem::path other = folder / name;
      if ((other.stem() == path.stem() || other.stem() == path.filename()) == same_stem &&
          names_weight_file(other))
        found.push_back(name);
    }
    if (found.size() == 1) return folder / found[0];
    if (!found.empty()) break;
  }
  const std::string usual = quote(std::filesystem::path(path).replace_extension(".bin").string());
  model.fail(
      found.empty()
          ? cat("it lacks the data of its tensors, and no BigDL weight file lies beside it; put that at ",
                usual, ", or copy the model again if it was saved as one file")
          : cat("its weights may be in any of ", quote_some(found),
                "; give only the right one the model's stem, as in ", usual));
}

void read_weight_file(const InputFile& input, Storages& storages) {
  WeightReader(input).read(storages);
}

}  // namespace mstore::bigdl
