#include "formats/safetensors/safetensors.hpp"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "formats/io/json.hpp"
#include "tensor/layout.hpp"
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

struct Record {
  DType dtype;
  Dims shape;
  std::uint64_t begin;
  std::uint64_t end;
};

Record read_record(const InputFile& input, const std::string& name, const Value& value) {
  const auto fail = [&](const std::string& cause) {
    input.fail(cat("the tensor ", quote(name), " ", cause));
  };
  const auto* fields = value.get_if<Dict>();
  const Value* dtype = fields != nullptr ? fields->find("dtype") : nullptr;
  if (dtype == nullptr || dtype->get_if<std::string>() == nullptr) fail("has no dtype");
  const auto* spelling = std::ranges::find(spellings, dtype->as<std::string>(), &Spelling::name);
  if (spelling == spellings.end()) {
    throw UnsupportedError(cat("cannot read ", quote(input.path()), ": the tensor ", quote(name),
                               " has the unknown dtype ", quote(dtype->as<std::string>())));
  }
  const Dims offsets = whole_numbers(fields->find("data_offsets")).value_or(Dims());
  if (offsets.size() != 2 || offsets[0] > offsets[1]) fail("has malformed data_offsets");
  Record record{spelling->dtype, whole_numbers(fields->find("shape")).value_or(Dims{-1}),
                static_cast<std::uint64_t>(offsets[0]), static_cast<std::uint64_t>(offsets[1])};
  const std::optional<std::uint64_t> nbytes = checked_nbytes(record.dtype, record.shape);
  if (!nbytes) fail("has a malformed shape, or one past the limits");
  if (nbytes != record.end - record.begin) {
    fail(cat("has ", record.end - record.begin, " bytes, and ", spelling->name, shape_text(record.shape),
             " takes ", nbytes.value_or(0)));
  }
  return record;
}

/// The format allows neither gaps nor overlaps.
void check_coverage(const InputFile& input, std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges,
                    std::uint64_t start) {
  std::ranges::sort(ranges);
  std::uint64_t end = 0;
  for (const auto& range : ranges) {
    if (range.first != end)
      input.fail(
          cat("its tensors ", range.first < end ? "overlap" : "leave a gap", " at offset ", start + end));
    end = range.second;
  }
  if (start + end != input.bytes().size()) {
    input.fail(cat("it has ", input.bytes().size(), " bytes and should have ", start + end,
                   "; copy or download it again"));
  }
}

std::string metadata_json(const Dict& metadata) {
  const Dict strings = metadata_as_text("safetensors", metadata);
  return strings.members.empty() ? "" : cat(json_string(metadata_key), ":", to_json(strings));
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
  const auto header_length = load_unaligned<std::uint64_t>(input.bytes().head(8).data());
  Value header = parse_json(input.slice(8, header_length, "its header").read(), input.path());
  const std::uint64_t start = 8 + header_length;

  Contents contents{"safetensors", Dict(), {}};
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  std::vector<std::pair<std::string, Record>> records;
  for (Member& member : header.as<Dict>().members) {
    auto& name = std::get<std::string>(member.key);
    if (name != metadata_key) {
      Record record = read_record(input, name, member.value);
      ranges.emplace_back(record.begin, record.end);
      records.emplace_back(std::move(name), std::move(record));
    } else if (auto* metadata = member.value.get_if<Dict>()) {
      contents.attachments.metadata = std::move(*metadata);
    } else if (!member.value.is_none()) {
      input.fail("its __metadata__ is not an object");
    }
  }
  check_coverage(input, std::move(ranges), start);
  Dict& tensors = contents.tree.as<Dict>();
  tensors.members.reserve(records.size());
  for (auto& [name, record] : records) {
    const Buffer buffer = input.buffer(input.bytes().substr(start + record.begin, record.end - record.begin));
    tensors.append(std::move(name), TensorView(buffer, 0, record.dtype, std::move(record.shape)));
  }
  return contents;
}

void write_tensors(const std::string& path, std::span<const NamedTensor> tensors, const Dict& metadata) {
  // Widest first aligns every tensor, with no gap.
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::size_t i) { return info(tensors[i].tensor.dtype()).size(); });
  std::vector<std::uint64_t> offsets(tensors.size());
  std::uint64_t total = 0;
  for (const std::size_t i : order) offsets[i] = std::exchange(total, total + tensors[i].tensor.nbytes());

  std::string header = "{" + metadata_json(metadata);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [name, tensor] = tensors[i];
    const auto* spelling = std::ranges::find(spellings, tensor.dtype(), &Spelling::dtype);
    if (spelling == spellings.end() || name == metadata_key) {
      throw UnsupportedError(cat("cannot write ", quote(path), ": safetensors cannot hold the ",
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
    throw UnsupportedError(cat("cannot write ", quote(path), ": ", tensors.size(),
                               " tensors pass the limit of ", largest_header,
                               " bytes on a safetensors header; export to .mstore instead"));
  }

  OutputFile out(path);
  out.write_number<std::uint64_t>(header.size());
  out.write(header);
  out.expect(total);
  for (const std::size_t i : order) out.write(tensors[i].tensor);
  out.publish();
}

std::vector<std::string> write(const Model& model, const std::string& path) {
  const std::vector<NamedTensor> tensors = flatten_for("safetensors", model.tree());
  warn_dropped("a safetensors file", "attached files (a folder can)", model.file_names());
  write_tensors(path, tensors, model.metadata());
  return {path};
}

}  // namespace mstore::safetensors
