#include <algorithm>
#include <map>

#include "base/report.hpp"
#include "formats/torch/arguments.hpp"
#include "formats/torch/rebuild.hpp"
#include "formats/torch/torch.hpp"
#include "formats/zip/input.hpp"

namespace mstore::torch {
namespace {

constexpr std::string_view pickle_member = "/data.pkl";
/// The number that the first pickle of a legacy file holds.
constexpr std::string_view legacy_magic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

Contents read_archive(const InputFile& input, Inputs& inputs) {
  zip::Input archive(input, inputs);
  // Every member lies in one folder, which is named after the file as it was first saved.
  const zip::Entry& main = *std::ranges::min_element(archive.entries(), {}, [](const zip::Entry& entry) {
    return entry.name.ends_with(pickle_member) ? entry.name.size() : SIZE_MAX;
  });
  const std::string_view folder = main.name.substr(0, main.name.size() - pickle_member.size() + 1);
  std::map<std::string_view, const zip::Entry*> members;
  for (const zip::Entry& entry : archive.entries()) {
    if (entry.name.starts_with(folder)) members[entry.name.substr(folder.size())] = &entry;
  }
  if (members.contains("constants.pkl")) {
    throw Unholdable("it is a TorchScript archive, which holds code; if you trust it, save ",
                     "torch.jit.load(path).state_dict() with torch.save");
  }

  const Buffer memory = archive.checked_buffer(main);
  ByteCursor cursor(text_of({memory.data, memory.size}), "its pickle");
  const Pickle pickle(cursor);
  check_globals(pickle);

  std::map<std::string_view, Buffer> unpacked;
  const auto find = [&](std::string_view key) {
    if (const auto found = unpacked.find(key); found != unpacked.end()) return found->second;
    const auto member = members.find(cat("data/", key));
    if (member == members.end()) throw Malformed("the storage ", quote(key), " is missing");
    return unpacked[key] = archive.buffer(*member->second);
  };
  const std::string order =
      members.contains("byteorder") ? archive.head(*members.at("byteorder"), 8) : "little";
  if (order != "little" && order != "big") throw Malformed("its byte order is ", quote(order));
  Value tree = rebuild(pickle, {find, order == "big"}, input.path());
  return {"torch", std::move(tree), {}, archive.checksummed()};
}

/// Three pickles of preamble, the tree, the keys of its storages, and then each storage after its length.
Value read_legacy(const InputFile& input) {
  ByteCursor cursor(input.bytes(), "its pickles and storages");
  const Pickle magic(cursor);
  const Pickle version(cursor);
  if (integer_of(version.root()) != 1001)
    throw Unholdable("it has PyTorch's legacy version ", version.root().number, ", and mstore reads 1001");
  const Pickle system(cursor);
  const Pickle pickle(cursor);
  check_globals(pickle);
  const Pickle keys(cursor);

  std::map<std::string_view, DType> dtypes;
  for (const PickleNode& node : pickle.nodes()) {
    if (node.kind != PickleNode::Kind::persistent) continue;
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
  return rebuild(pickle, {find}, input.path());
}

}  // namespace

bool recognise(Stretch bytes) {
  return (bytes.starts_with("\x80") && bytes.head(32).find(legacy_magic) != std::string_view::npos) ||
         zip::holds(bytes, pickle_member);
}

Contents read(const InputFile& input, Inputs& inputs) {
  if (zip::recognise(input.bytes())) return read_archive(input, inputs);
  return {"torch", read_legacy(input), {}};
}

}  // namespace mstore::torch
