#pragma once

#include "base/arithmetic.hpp"
#include "model/record_list.hpp"
#include "mstore/mstore.hpp"
#include "tree/records.hpp"

namespace mstore {

/// A small file can describe a huge tensor, by broadcasting or by zero chunks.
inline bool is_small(const Model& model) {
  const Sizes sizes = model.sizes();
  std::uint64_t total = sizes.logical_bytes;
  add_saturating(total, sizes.stored_bytes);
  for (const std::string& name : model.file_names()) add_saturating(total, model.file_size(name));
  return total <= 1 << 20;
}

/// Uses it as an import would. False if it is too large for all of it to be read.
inline bool use_model(const Model& model) {
  model.infos();
  model.metadata();
  if (!is_small(model)) return false;
  list_records(model);
  for_each_record(model.tree(), RecordSearch::members_and_heads,
                  [](const std::string& /*name*/, const Dict& record) { as_record(record); });
  model.id();
  model.verify();
  for (const std::string& name : model.names()) model.get(name).clone();
  return true;
}

}  // namespace mstore
