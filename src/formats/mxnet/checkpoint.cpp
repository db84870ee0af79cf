#include "formats/mxnet/checkpoint.hpp"

#include <algorithm>
#include <unordered_set>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/mxnet/arrays.hpp"
#include "formats/mxnet/symbol.hpp"
#include "graph/operator_table.hpp"
#include "graph/roles.hpp"
#include "graph/upgrade.hpp"
#include "model/source.hpp"
#include "tree/names.hpp"

namespace mstore::mxnet {
namespace {

using Roles = std::unordered_map<std::string, graph::Role>;

constexpr std::string_view params_extension = ".params";

/// One record for each tie, in its first name's place and under its last name. MXNet feeds each variable
/// from a record of its own, so the names that the graph uses all stay.
void drop_aliases(const Model& model, const Roles& roles, std::vector<Array>& arrays) {
  const auto needed = [&](const Array& array) { return roles.contains(graph::variable_name(array.name)); };
  std::vector<Array> kept;
  std::vector<std::string> repeated;
  std::unordered_map<std::string, std::size_t> places;
  for (Array& array : arrays) {
    const auto [place, fresh] = places.try_emplace(tie_of(model, array), kept.size());
    if (fresh) {
      kept.push_back(std::move(array));
    } else if (!needed(kept[place->second])) {
      kept[place->second].name = array.name;
    } else if (needed(array)) {
      repeated.push_back(array.name);
      kept.push_back(std::move(array));
    }
  }
  if (!repeated.empty()) {
    report_warning(
        cat("these tied tensors are variables of their own in the graph, so they are written again: ",
            quote_some(repeated)));
  }
  arrays = std::move(kept);
}

/// A name that has `arg:` or `aux:` keeps it, unless the graph shows that it is auxiliary.
void add_roles(const Roles& roles, std::vector<Array>& arrays) {
  std::unordered_set<std::string> seen;
  std::vector<std::string> unused;
  for (Array& array : arrays) {
    const std::string variable = graph::variable_name(array.name);
    const auto found = roles.find(variable);
    if (found == roles.end()) unused.push_back(array.name);
    const graph::Role role = found != roles.end() ? found->second : graph::Role();
    if (role.auxiliary) {
      array.name = "aux:" + variable;
    } else if (variable == array.name) {
      if (!role.doubt.empty())
        throw NotFoundError(
            cat("cannot tell whether ", quote(variable), " is arg: or aux:, as ", role.doubt));
      array.name = "arg:" + variable;
    }
    if (!seen.insert(array.name).second)
      throw UnsupportedError(cat("two tensors would be written as ", quote(array.name), "; remove one"));
  }
  if (!unused.empty()) {
    report_warning(
        cat("the graph has no variable for these tensors, so MXNet loads them only with ignore_extra: ",
            quote_some(unused)));
  }
}

bool needs_numpy_shapes(const Dict& metadata, const std::optional<Graph>& symbol, const ArrayList& list) {
  const Value* noted = metadata.find(numpy_shapes_key);
  return (noted != nullptr && *noted == Value(true)) ||
         (symbol && graph::integer_attribute(*symbol, "is_np_shape").value_or(0) != 0) ||
         std::ranges::any_of(list.arrays, [](const Array& array) {
           const auto* tensor = array.value.get_if<TensorView>();
           return tensor != nullptr && tensor->rank() == 0;
         });
}

/// MXNet's Python loader fails on a whole file for one placeholder. In a list, they hold the others' places.
void drop_placeholders(ArrayList& list) {
  std::vector<std::string> names;
  for (const Array& array : list.arrays) {
    if (array.value.is_none()) names.push_back(array.name);
  }
  if (list.named) {
    std::erase_if(list.arrays, [](const Array& array) { return array.value.is_none(); });
    warn_dropped("mxnet", "None", names);
  } else if (!names.empty()) {
    report_warning(
        cat("MXNet's Python loader refuses the placeholders written for None: ", quote_some(names)));
  }
}

ArrayList arrays_to_write(const Model& model, const std::optional<Graph>& symbol, bool deduplicate) {
  ArrayList list = arrays_of(model);
  drop_placeholders(list);
  const Roles roles = symbol ? graph::variable_roles(*symbol) : Roles();
  if (list.named && deduplicate) drop_aliases(model, roles, list.arrays);
  if (list.named && symbol) add_roles(roles, list.arrays);
  const Dict metadata = model.metadata();
  list.numpy_shapes = needs_numpy_shapes(metadata, symbol, list);

  std::vector<std::string> keys = exported_keys(metadata);
  std::erase(keys, numpy_shapes_key);
  warn_dropped("mxnet", "metadata", keys);
  warn_dropped("mxnet", "attached files", model.file_names());
  return list;
}

ExportedPaths choose_paths(const std::string& prefix, const ExportOptions& options, bool has_graph) {
  if (options.symbol_path && !has_graph) {
    throw ArgumentError(cat("the model has no graph to write to ", quote(options.symbol_path->string()),
                            "; leave out the symbol path, or save the model with its graph"));
  }
  std::string epoch = cat(options.epoch);
  epoch.insert(0, 4 - std::min<std::size_t>(epoch.size(), 4), '0');
  ExportedPaths paths{{}, options.params_path.value_or(cat(prefix, "-", epoch, params_extension))};
  if (!has_graph) return paths;
  paths.symbol_path = options.symbol_path.value_or(prefix + "-symbol.json");
  const auto resolved = [](const std::filesystem::path& path) {
    std::error_code error;
    const std::filesystem::path real = std::filesystem::weakly_canonical(os::absolute(path), error);
    return error ? path : real;
  };
  if (resolved(*paths.symbol_path) == resolved(paths.params_path)) {
    throw ArgumentError(cat("the symbol and the parameters would both be written to ",
                            quote(paths.params_path.string()), "; choose two paths"));
  }
  return paths;
}

}  // namespace

std::optional<std::string> symbol_path_for(const std::string& params_path) {
  if (!params_path.ends_with(params_extension)) return {};
  std::string prefix = params_path.substr(0, params_path.size() - params_extension.size());
  const std::size_t dash = prefix.find_last_not_of("0123456789");
  if (dash != std::string::npos && prefix[dash] == '-' && prefix.size() - dash > 4) prefix.resize(dash);
  return prefix + "-symbol.json";
}

void attach_symbol(const std::string& params_path, Contents& contents) {
  const std::optional<std::string> path = symbol_path_for(params_path);
  if (!contents.attachments.graph && path && os::status(*path))
    contents.attachments.graph = read_symbol(InputFile(os::File::open(*path)));
}

ExportOptions options_for(const Model& model, const std::string& destination, ExportOptions options) {
  const std::optional<std::string> symbol_path = symbol_path_for(destination);
  if (!symbol_path) return options;
  if (!options.params_path) options.params_path = destination;
  if (!options.symbol_path && !ModelAccess::source(model)->description().graph.empty())
    options.symbol_path = *symbol_path;
  return options;
}

ExportedPaths write_checkpoint(const Model& model, const std::string& prefix, const ExportOptions& options) {
  std::optional<Graph> symbol = model.graph();
  ExportedPaths paths = choose_paths(prefix, options, symbol.has_value());
  if (symbol) symbol = graph_to_write(*symbol, options.remove_amp_cast);
  const ArrayList list = arrays_to_write(model, symbol, options.deduplicate);

  std::optional<OutputFile> symbol_file;
  if (symbol) {
    symbol_file.emplace(os::absolute(*paths.symbol_path));
    symbol_file->write(symbol_text(*symbol));
    symbol_file->finish();
  }
  OutputFile params_file(os::absolute(paths.params_path));
  write_params(list, params_file);
  params_file.finish();
  // Whoever watches for a new epoch then finds its symbol in place.
  if (symbol_file) symbol_file->publish();
  params_file.publish();
  return paths;
}

}  // namespace mstore::mxnet
