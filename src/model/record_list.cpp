#include "model/record_list.hpp"

#include <map>

#include "model/source.hpp"
#include "tree/decoder.hpp"
#include "tree/names.hpp"
#include "tree/records.hpp"

namespace mstore {

std::vector<RecordUse> list_records(const Model& model) {
  std::vector<RecordUse> uses;
  const Description& description = ModelAccess::source(model)->description();
  if (description.text.find(record_mark) != std::string_view::npos) {
    std::map<std::string, std::size_t> positions;
    for_each_record(decode_tree(description, {}, [](std::uint32_t) { return Value(); }),
                    RecordSearch::members_and_heads, [&](const std::string& name, const Dict& record) {
                      const auto [position, fresh] = positions.try_emplace(*record_type(record), uses.size());
                      if (fresh) uses.push_back({position->first, 0, name});
                      ++uses[position->second].count;
                    });
  }
  const Dict metadata = model.metadata();
  const Value* dropped = metadata.find(std::string(dropped_types_key));
  if (dropped == nullptr || items_of(*dropped) == nullptr) return uses;
  for (const Value& type : *items_of(*dropped)) {
    if (const auto* name = type.get_if<std::string>()) uses.push_back({*name, 0, {}});
  }
  return uses;
}

}  // namespace mstore
