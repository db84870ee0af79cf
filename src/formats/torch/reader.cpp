#include <algorithm>
#include <map>

#include "base/report.hpp"
#include "formats/torch/arguments.hpp"
#include "formats/torch/rebuild.hpp"
#include "formats/torch/saves.hpp"
#include "formats/torch/torch.hpp"
#include "formats/zip/input.hpp"
#include "model/record_list.hpp"
#include "mstore/record.hpp"

namespace mstore::torch {
namespace {

constexpr std::string_view pickle_member = "/data.pkl";
/// The number that the first pickle of a legacy file holds.
constexpr std::string_view legacy_magic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::string_view legacy_magic_in_decimal = "L119547037146038801333356L\n";

Contents contents_of(Value tree, const Shortfall& shortfall, const std::string& path) {
  Contents contents{"torch", std::move(tree), {}};
  if (!shortfall.changes.empty()) {
    report_warning(cat("in ", quote(path), ", mstore reads ",
                       join({shortfall.changes.begin(), shortfall.changes.end()}, ", ")));
  }
  if (!shortfall.dropped_types.empty()) {
    const std::vector<std::string> names(shortfall.dropped_types.begin(), shortfall.dropped_types.end());
    report_warning(cat(quote(path), " also names ", quote_some(names), ", of which the tree has no record"));
    contents.attachments.metadata.append(std::string(dropped_types_key), List{{names.begin(), names.end()}});
  }
  return contents;
}

class TorchArchive {
 public:
  TorchArchive(zip::Input& archive, Shortfall& shortfall) : archive_(archive), shortfall_(shortfall) {
    if (std::ranges::none_of(archive_.entries(),
                             [](const zip::Entry& entry) { return entry.name.ends_with(pickle_member); }))
      throw Malformed("it has no pickle");
    // Every member lies in one folder, which is named after the file as it was first saved.
    const zip::Entry& main = *std::ranges::min_element(archive_.entries(), {}, [](const zip::Entry& entry) {
      return entry.name.ends_with(pickle_member) ? entry.name.size() : SIZE_MAX;
    });
    const std::string_view folder = main.name.substr(0, main.name.size() - pickle_member.size() + 1);
    for (const zip::Entry& entry : archive_.entries()) {
      if (entry.name.starts_with(folder)) members_[entry.name.substr(folder.size())] = &entry;
    }
  }

  Value read() { return members_.contains("constants.pkl") ? read_script() : unpickle("data", nullptr); }

 private:
  /// Empty if there is no such member.
  std::string_view whole(const std::string& name) {
    const auto member = members_.find(name);
    if (member == members_.end()) return {};
    const Buffer& memory = texts_.emplace_back(archive_.checked_buffer(*member->second));
    return text_of({memory.data, memory.size});
  }

  /// The pickle STEM.pkl, whose storages are in the folder STEM.
  Value unpickle(std::string_view stem, ScriptClasses* script) {
    ByteCursor cursor(whole(cat(stem, ".pkl")), "its pickle");
    const Pickle pickle(cursor);
    std::map<std::string_view, Buffer> unpacked;
    const auto find = [&](std::string_view key) {
      if (const auto found = unpacked.find(key); found != unpacked.end()) return found->second;
      const auto member = members_.find(cat(stem, "/", key));
      if (member == members_.end()) throw Malformed("the storage ", quote(key), " is missing");
      return unpacked[key] = archive_.buffer(*member->second);
    };
    const std::string order =
        members_.contains("byteorder") ? archive_.head(*members_.at("byteorder"), 8) : "little";
    if (order != "little" && order != "big") throw Malformed("its byte order is ", quote(order));
    return rebuild(pickle, {find, order == "big"}, script, shortfall_);
  }

  Value read_script() {
    ScriptClasses classes([this](const std::string& name) { return whole(name); });
    Value tree = unpickle("data", &classes);
    // Tracing and freezing move tensors into the code, which finds them here.
    Value constants = unpickle("constants", &classes);
    if (constants == Value(Tuple())) return tree;
    std::optional<Record> root = as_record(tree);
    if (!root) return Dict{{"module", std::move(tree)}, {"constants", std::move(constants)}};
    root->args.push_back(std::move(constants));
    return record_value(std::move(*root));
  }

  zip::Input& archive_;
  Shortfall& shortfall_;
  std::map<std::string_view, const zip::Entry*> members_;
  std::vector<Buffer> texts_;
};

/// Three pickles of preamble, the tree, the keys of its storages, and then each storage after its length.
Contents read_legacy(const InputFile& input) {
  ByteCursor cursor(input.bytes(), "its pickles and storages");
  const Pickle magic(cursor);
  const Pickle version(cursor);
  if (integer_of(version.root()) != 1001)
    throw Unholdable("it has PyTorch's legacy version ", version.root().number, ", and mstore reads 1001");
  const Pickle system(cursor);
  const Pickle pickle(cursor);
  const Pickle keys(cursor);

  std::map<std::string_view, DType> dtypes;
  for (const PickleNode& node : pickle.nodes()) {
    if (!is_storage(node)) continue;
    const StorageId id(node);
    dtypes.emplace(id.key, id.dtype);
  }
  std::map<std::string_view, Buffer> buffers;
  for (const PickleNode* key : sequence_of(keys.root())) {
    const auto dtype = dtypes.find(string_of(*key));
    const auto count = cursor.number<std::uint64_t>();
    if (dtype == dtypes.end() || count > UINT64_MAX / 16)
      throw Malformed("the storage ", quote(key->text), " has no type, or an impossible size");
    buffers[dtype->first] = input.buffer(cursor.pass(count * info(dtype->second).size()));
  }
  if (!cursor.rest().empty()) {
    report_warning(cat("only the first save in ", quote(input.path()), " is read; ", cursor.rest().size(),
                       " bytes follow it"));
  }
  const auto find = [&](std::string_view key) {
    if (!buffers.contains(key)) throw Malformed("the storage ", quote(key), " is missing");
    return buffers.at(key);
  };
  Shortfall shortfall;
  Value tree = rebuild(pickle, {find}, nullptr, shortfall);
  return contents_of(std::move(tree), shortfall, input.path());
}

}  // namespace

bool recognise(Stretch bytes) {
  return (bytes.starts_with("\x80") && bytes.head(32).find(legacy_magic) != std::string_view::npos) ||
         bytes.starts_with(legacy_magic_in_decimal) || zip::holds(bytes, pickle_member);
}

Contents read(const InputFile& input, Inputs& inputs) {
  if (!zip::recognise(input.bytes())) return read_legacy(input);
  Saves saves;
  Value tree = saves.read(input, input.bytes(), inputs);
  return saves.contents("torch", std::move(tree), input.path());
}

Value Saves::read(const InputFile& input, Stretch bytes, Inputs& inputs) {
  zip::Input archive(input, bytes, inputs);
  Value tree = TorchArchive(archive, shortfall_).read();
  checksummed_ &= archive.checksummed();
  return tree;
}

Contents Saves::contents(std::string format, Value tree, const std::string& origin) const {
  Contents made = contents_of(std::move(tree), shortfall_, origin);
  made.format = std::move(format);
  made.checksummed = checksummed_;
  return made;
}

}  // namespace mstore::torch
