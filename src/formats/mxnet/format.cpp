#include "formats/mxnet/format.hpp"

#include "base/text.hpp"
#include "formats/folder/shard_index.hpp"
#include "formats/mxnet/checkpoint.hpp"
#include "formats/mxnet/params.hpp"
#include "formats/mxnet/symbol.hpp"

namespace mstore::mxnet {
namespace {

/// A file cut short within its magic counts, so that it is reported as such.
bool is_params(Stretch bytes) {
  const std::string_view magic = text_of(std::as_bytes(std::span(&list_magic, 1)));
  return !bytes.empty() && magic.starts_with(bytes.head(magic.size()));
}

/// A shard index may name a tensor "nodes", and a symbol may name a node "weight_map".
bool is_symbol(Stretch bytes) {
  const auto has = [&](std::string_view word) { return bytes.read().find(word) != std::string_view::npos; };
  return looks_like_json(bytes) && has(R"("nodes")") && (has(R"("arg_nodes")") || !has(R"("weight_map")"));
}

}  // namespace

bool recognise(Stretch bytes) {
  return is_params(bytes) || is_symbol(bytes);
}

Contents read(const InputFile& input, Inputs& /*inputs*/) {
  if (is_params(input.bytes())) return read_params(input);
  return {"mxnet", Dict(), {.graph = read_symbol(input)}};
}

std::vector<std::string> write(const Model& model, const std::string& path) {
  const ExportedPaths paths = write_checkpoint(model, path, options_for(model, path, {}));
  if (!paths.symbol_path) return {paths.params_path};
  return {*paths.symbol_path, paths.params_path};
}

}  // namespace mstore::mxnet
