#include "formats/safetensors/safetensors.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/arithmetic.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/foreign_source.hpp"
#include "formats/io/byte_cursor.hpp"
#include "formats/io/checkpoint_names.hpp"
#include "formats/io/json.hpp"
#include "formats/io/opaque.hpp"
#include "tensor/far_view.hpp"
#include "tensor/layout.hpp"
#include "tensor/memory.hpp"
#include "tree/names.hpp"

namespace mstore::safetensors {
namespace {

/// The most that the format's own library reads.
constexpr std::uint64_t largest_header = 100'000'000;
constexpr std::string_view metadata_key = "__metadata__";

struct Spelling {
  std::string_view name;
  DType dtype;
};

constexpr auto spellings = std::to_array<Spelling>({
    {"F32", DType::float32},
    {"F16", DType::float16},
    {"BF16", DType::bfloat16},
    {"F64", DType::float64},
    {"BOOL", DType::boolean},
    {"U8", DType::uint8},
    {"I8", DType::int8},
    {"U16", DType::uint16},
    {"I16", DType::int16},
    {"U32", DType::uint32},
    {"I32", DType::int32},
    {"U64", DType::uint64},
    {"I64", DType::int64},
    {"C64", DType::complex64},
    {"F8_E4M3", DType::float8_e4m3fn},
    {"F8_E4M3FNUZ", DType::float8_e4m3fnuz},
    {"F8_E5M2", DType::float8_e5m2},
    {"F8_E5M2FNUZ", DType::float8_e5m2fnuz},
    {"F8_E8M0", DType::float8_e8m0fnu},
    {"F6_E2M3", DType::float6_e2m3fn},
    {"F6_E3M2", DType::float6_e3m2fn},
    {"F4", DType::float4_e2m1fn},
});

std::optional<Dims> whole_numbers(const Value* value) {
  const List* list = value != nullptr ? value->get_if<List>() : nullptr;
  if (list == nullptr) return {};
  Dims numbers;
  for (const Value& item : list->items) {
    const auto* number = item.get_if<std::int64_t>();
    if (number == nullptr || *number < 0) return {};
    numbers.push_back(*number);
  }
  return numbers;
}

struct TensorEntry {
  /// Null if it is unknown.
  const Spelling* spelling;
  std::string dtype;
  Dims shape;
  std::uint64_t begin;
  std::uint64_t end;
};

class Parser {
 public:
  /// Gives the memory of one tensor's bytes.
  using MakeBuffer = std::function<Buffer(Stretch)>;

  Parser(Stretch bytes, const std::string& origin) : bytes_(bytes), origin_(origin) {}

  Value header() const {
    const auto length = load_unaligned<std::uint64_t>(bytes_.head(8).data());
    if (length > bytes_.size() - 8) {
      fail(cat("it has ", bytes_.size(), " bytes, and needs ", 8 + length, " for its header at offset 8",
               "; it is cut short or damaged, so copy or download it again"));
    }
    return parse_json(bytes_.substr(8, length).read(), origin_);
  }

  Contents run(const MakeBuffer& make_buffer) const {
    Value fields = header();
    const std::uint64_t start = 8 + load_unaligned<std::uint64_t>(bytes_.head(8).data());
    Contents contents{"safetensors", Dict(), {}};
    Entries entries;
    for (Member& member : fields.as<Dict>().members) {
      auto& name = std::get<std::string>(member.key);
      if (name != metadata_key) {
        TensorEntry entry = read_entry(name, member.value);
        entries.emplace_back(std::move(name), std::move(entry));
      } else if (auto* metadata = member.value.get_if<Dict>()) {
        contents.attachments.metadata = std::move(*metadata);
      } else if (!member.value.is_none()) {
        fail("its __metadata__ is not an object");
      }
    }
    check_coverage(entries, start);
    report_unknown(entries);
    Dict& tensors = contents.tree.as<Dict>();
    tensors.members.reserve(entries.size());
    for (auto& [name, entry] : entries) {
      const Buffer buffer = make_buffer(bytes_.substr(start + entry.begin, entry.end - entry.begin));
      tensors.append(std::move(name),
                     entry.spelling != nullptr
                         ? Value(TensorView(buffer, 0, entry.spelling->dtype, std::move(entry.shape)))
                         : opaque_tensor("safetensors.opaque", buffer, entry.dtype, entry.shape));
    }
    return contents;
  }

 private:
  using Entries = std::vector<std::pair<std::string, TensorEntry>>;

  [[noreturn]] void fail(const std::string& cause) const {
    throw FormatError(cat("cannot read ", quote(origin_), ": ", cause));
  }

  TensorEntry read_entry(const std::string& name, const Value& value) const {
    const auto refuse = [&](const std::string& cause) { fail(cat("the tensor ", quote(name), " ", cause)); };
    const auto* fields = value.get_if<Dict>();
    const Value* dtype = fields != nullptr ? fields->find("dtype") : nullptr;
    if (dtype == nullptr || dtype->get_if<std::string>() == nullptr) refuse("has no dtype");
    const Dims offsets = whole_numbers(fields->find("data_offsets")).value_or(Dims());
    if (offsets.size() != 2 || offsets[0] > offsets[1]) refuse("has malformed data_offsets");
    const auto* spelling = std::ranges::find(spellings, dtype->as<std::string>(), &Spelling::name);
    const bool known = spelling != spellings.end();
    TensorEntry entry{known ? spelling : nullptr, known ? "" : dtype->as<std::string>(),
                      whole_numbers(fields->find("shape")).value_or(Dims{-1}),
                      static_cast<std::uint64_t>(offsets[0]), static_cast<std::uint64_t>(offsets[1])};
    const std::optional<std::uint64_t> nbytes =
        checked_nbytes(known ? spelling->dtype : DType::uint8, entry.shape);
    if (!nbytes) refuse("has a malformed shape, or one past the limits");
    if (known && nbytes != entry.end - entry.begin) {
      refuse(cat("has ", entry.end - entry.begin, " bytes, and ", spelling->name, shape_text(entry.shape),
                 " takes ", nbytes.value_or(0)));
    }
    return entry;
  }

  /// The format allows neither gaps nor overlaps.
  void check_coverage(const Entries& entries, std::uint64_t start) const {
    std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
    ranges.reserve(entries.size());
    for (const auto& [name, entry] : entries) ranges.emplace_back(entry.begin, entry.end);
    std::ranges::sort(ranges);
    std::uint64_t end = 0;
    for (const auto& range : ranges) {
      if (range.first != end)
        fail(cat("its tensors ", range.first < end ? "overlap" : "leave a gap", " at offset ", start + end));
      end = range.second;
    }
    if (start + end > bytes_.size())
      fail(cat("it has ", bytes_.size(), " bytes and should have ", start + end,
               "; copy or download it again"));
    if (start + end == bytes_.size()) return;
    report_warning(cat(quote(origin_), " has ", bytes_.size() - start - end,
                       " bytes after its last tensor, which are left out; they start with ",
                       quote(bytes_.substr(start + end).head(24))));
  }

  void report_unknown(const Entries& entries) const {
    std::vector<std::string> names;
    std::string cause;
    for (const auto& [name, entry] : entries) {
      if (entry.spelling != nullptr) continue;
      if (names.empty())
        cause = cat("the tensor ", quote(name), " has the unknown dtype ", quote(entry.dtype));
      names.push_back(name);
    }
    report_opaque(origin_, cause, names, entries.size());
  }

  Stretch bytes_;
  const std::string& origin_;
};

/// A file's header, and the order of the tensors after it.
struct Layout {
  std::string header;
  std::vector<std::size_t> order;
  std::uint64_t tensor_bytes = 0;
};

Layout lay_out(const std::string& subject, std::span<const NamedTensor> tensors, const Dict& metadata,
               bool has_metadata) {
  // Widest first aligns every tensor, with no gap.
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::size_t i) { return info(tensors[i].tensor.dtype()).size(); });
  std::vector<std::uint64_t> offsets(tensors.size());
  std::uint64_t total = 0;
  for (const std::size_t i : order) {
    offsets[i] = std::exchange(total, total + tensors[i].tensor.nbytes());
    expect_read(tensors[i].tensor, 0, tensors[i].tensor.nbytes());
  }

  std::string header = "{";
  if (const Dict strings = metadata_as_text("safetensors", metadata);
      has_metadata || !strings.members.empty())
    header += cat(json_string(metadata_key), ":", to_json(strings));
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [name, tensor] = tensors[i];
    const auto* spelling = std::ranges::find(spellings, tensor.dtype(), &Spelling::dtype);
    if (spelling == spellings.end() || name == metadata_key) {
      throw UnsupportedError(cat("cannot write ", subject, ": safetensors cannot hold the ",
                                 info(tensor.dtype()).name, " tensor ", quote(name),
                                 "; export to .mstore instead"));
    }
    header += cat(header.size() > 1 ? "," : "", json_string(name), R"(:{"dtype":")", spelling->name,
                  R"(","shape":)", shape_text(tensor.shape()), R"(,"data_offsets":[)", offsets[i], ",",
                  offsets[i] + tensor.nbytes(), "]}");
  }
  header += '}';
  header.resize(round_up(8 + header.size(), 64) - 8, ' ');
  if (header.size() > largest_header) {
    throw UnsupportedError(cat("cannot write ", subject, ": ", tensors.size(), " tensors pass the limit of ",
                               largest_header, " bytes on a safetensors header; export to .mstore instead"));
  }
  std::string length;
  append_number<std::uint64_t>(length, header.size());
  return {length + header, std::move(order), total};
}

}  // namespace

std::string_view spelling_of(DType dtype) {
  const auto* found = std::ranges::find(spellings, dtype, &Spelling::dtype);
  return found != spellings.end() ? found->name : "";
}

bool recognise(Stretch bytes) {
  const std::string_view start = bytes.head(4096);
  if (start.size() < 9 || load_unaligned<std::uint64_t>(start.data()) > UINT32_MAX) return false;
  const std::size_t first = start.find_first_not_of(" \t\r\n", 8);
  return first != std::string_view::npos && start[first] == '{';
}

Contents read(const InputFile& input, Inputs& /*inputs*/) {
  return read_from(input, 0);
}

Contents read_from(const InputFile& input, std::uint64_t start) {
  return Parser(input.bytes().substr(start), input.path()).run([&](Stretch part) {
    return input.buffer(part);
  });
}

bool has_metadata(const InputFile& input) {
  if (!recognise(input.bytes())) return false;
  const Value header = Parser(input.bytes(), input.path()).header();
  const Value* metadata = header.as<Dict>().find(std::string(metadata_key));
  return metadata != nullptr && !metadata->is_none();
}

Value decode(std::string_view bytes) {
  const std::string origin = "<bytes>";
  if (!recognise(bytes)) {
    throw FormatError(cat("cannot read ", bytes.size(), " bytes that start with ", quote(bytes.substr(0, 24)),
                          ": they are not safetensors; for a file of any format, use load_file"));
  }
  const auto copy = [](Stretch part) {
    Buffer memory = allocate(part.size(), true);
    std::ranges::copy(bytes_of(part.read()), memory.data);
    return memory;
  };
  return Parser(bytes, origin).run(copy).tree;
}

std::string encode(std::span<const NamedTensor> tensors, const Dict& metadata, bool has_metadata) {
  auto [bytes, order, total] = lay_out("bytes", tensors, metadata, has_metadata);
  std::size_t end = bytes.size();
  bytes.resize(end + total);
  for (const std::size_t i : order) {
    const TensorView& tensor = tensors[i].tensor;
    if (tensor.nbytes() > 0)
      tensor.read(0, std::as_writable_bytes(std::span(bytes).subspan(end, tensor.nbytes())));
    end += tensor.nbytes();
  }
  return std::move(bytes);
}

void write_tensors(const std::string& path, std::span<const NamedTensor> tensors, const Dict& metadata,
                   bool has_metadata) {
  const Layout layout = lay_out(quote(path), tensors, metadata, has_metadata);
  OutputFile out(path);
  out.write(layout.header);
  out.expect(layout.tensor_bytes);
  for (const std::size_t i : layout.order) out.write(tensors[i].tensor);
  out.publish();
}

std::vector<std::string> write(const Model& model, const std::string& path) {
  Value tree = tree_to_write(model);
  Dict metadata = model.metadata();
  restore_checkpoint_names(model, "", tree, metadata);
  const std::vector<NamedTensor> tensors = flatten_for("safetensors", tree);
  std::vector<std::string> files = model.file_names();
  std::erase(files, checkpoint_recipe_name);
  warn_dropped("a safetensors file", "attached files (a folder can)", files);
  write_tensors(path, tensors, metadata);
  return {path};
}

}  // namespace mstore::safetensors
