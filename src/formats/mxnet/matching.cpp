#include "formats/mxnet/matching.hpp"

#include <algorithm>
#include <unordered_map>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/mxnet/arrays.hpp"
#include "graph/operator_table.hpp"

namespace mstore::mxnet {
namespace {

/// Which parameter each name belongs to.
using Owners = std::unordered_map<std::string, std::size_t>;

Owners owners_by(std::vector<std::string> Parameter::* names, const std::vector<Parameter>& parameters) {
  Owners owners;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    for (const std::string& name : parameters[i].*names) owners.emplace(name, i);
  }
  return owners;
}

/// A file uses one naming scheme throughout, and does not say which.
Owners likelier_owners(const std::vector<Parameter>& parameters, const std::vector<Array>& arrays) {
  const auto hits = [&](const Owners& owners) {
    return std::ranges::count_if(
        arrays, [&](const Array& array) { return owners.contains(graph::variable_name(array.name)); });
  };
  const Owners paths = owners_by(&Parameter::paths, parameters);
  const Owners flat_names = owners_by(&Parameter::flat_names, parameters);
  return hits(flat_names) > hits(paths) ? flat_names : paths;
}

}  // namespace

std::vector<Value> match_parameters(const Model& model, const std::vector<Parameter>& parameters,
                                    const MatchOptions& options) {
  const ArrayList list = arrays_of(model);
  if (!list.named && !list.arrays.empty())
    throw FormatError("the model is a list of arrays with no names, so it cannot be matched to a block");
  const Owners owners = likelier_owners(parameters, list.arrays);
  std::vector<const Array*> chosen(parameters.size());
  std::vector<std::string> extra;
  std::vector<std::string> overridden;
  for (const Array& array : list.arrays) {
    if (array.value.is_none()) continue;
    const auto owner = owners.find(graph::variable_name(array.name));
    if (owner == owners.end()) {
      extra.push_back(array.name);
      continue;
    }
    const Array* earlier = std::exchange(chosen[owner->second], &array);
    if (earlier != nullptr && tie_of(model, *earlier) != tie_of(model, array) &&
        earlier->value != array.value)
      overridden.push_back(earlier->name);
  }

  std::vector<Value> values;
  std::vector<std::string> missing;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    values.push_back(chosen[i] != nullptr ? chosen[i]->value : Value());
    if (chosen[i] == nullptr) missing.push_back(join(parameters[i].paths, " or "));
  }
  if (!missing.empty() && !options.allow_missing) {
    throw NotFoundError(cat("the model has no tensor for the parameters ", quote_some(missing),
                            extra.empty() ? "" : ", and it has ", quote_some(extra),
                            "; use allow_missing to leave them as they are"));
  }
  if (!extra.empty() && !options.ignore_extra) {
    throw NotFoundError(cat("the block has no parameter for the tensors ", quote_some(extra),
                            "; use ignore_extra to skip them"));
  }
  if (!overridden.empty()) {
    report_warning(
        cat("the block shares parameters that differ in the model; as in MXNet, the last wins over ",
            quote_some(overridden)));
  }
  return values;
}

}  // namespace mstore::mxnet
