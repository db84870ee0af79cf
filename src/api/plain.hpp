#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "mstore/model.hpp"

// Reports as plain values: the one spelling of their fields, for JSON, Python and Perl.
namespace mstore {

Value plain(const Version& version);
Value plain(const TensorInfo& tensor);
Value plain(const TensorStats& stats);
Value plain(const Sizes& sizes);
Value plain(const Damage& damage);
Value plain(const VerifyReport& report);
Value plain(const NameChanges& changes);
Value plain(const ChangeSize& size);
Value plain(const DiffReport& report);
Value plain(const NameUsage& usage);
Value plain(const UsageReport& report);
Value plain(const RemoteUsageReport& report);
Value plain(const GcReport& report);
Value plain(const TransferReport& report);
Value plain(const QuantizedMatrix& matrix);
Value plain(const QuantizeReport& report);
Value plain(const GraphSummary& summary);

template <typename T>
  requires std::is_arithmetic_v<T> || std::same_as<T, std::string>
Value plain(const T& value) {
  return value;
}

template <typename T>
Value plain(const std::vector<T>& items) {
  List list;
  list.items.reserve(items.size());
  for (const T& item : items) list.items.push_back(plain(item));
  return list;
}

template <typename T>
Value plain(const std::map<std::string, T>& items) {
  Dict dict;
  for (const auto& [key, item] : items) dict.append(key, plain(item));
  return dict;
}

template <typename T>
Value plain(const std::optional<T>& value) {
  return value ? plain(*value) : Value();
}

}  // namespace mstore
