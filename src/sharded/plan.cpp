#include "sharded/plan.hpp"

#include <algorithm>

#include "arena/budget.hpp"

namespace mstore::sharded {

Allowance Allowance::of_store(std::uint64_t bytes, const Environment& environment) {
  // Each of these also ends a run. Beyond them, a writer adds one segment now, and may have added one for a
  // part that is frozen.
  const std::size_t full_segments = bytes / environment.segment_size;
  const std::size_t runs = environment.most_runs - environment.most_runs / 8;
  return {(budget::segments(bytes, environment.segment_size) - full_segments) / 2 - 8,
          runs - std::min(runs, full_segments)};
}

void Plan::encode(WireWriter& out) const {
  out.put(allowance);
  out.put<std::uint64_t>(shardings.size());
  for (const Sharding& sharding : shardings) sharding.encode(out);
  for (const Storage& storage : storages) {
    out.put_text(storage.key);
    out.put(storage.dtype);
    out.put(storage.sharding);
  }
}

Plan Plan::decode(WireReader& in) {
  Plan plan{.allowance = in.get<Allowance>()};
  for (auto count = in.get<std::uint64_t>(); count > 0; --count)
    plan.shardings.push_back(Sharding::decode(in));
  while (!in.at_end())
    plan.storages.push_back({std::string(in.get_text()), in.get<DType>(), in.get<std::uint32_t>()});
  return plan;
}

std::uint64_t Plan::bytes() const {
  std::uint64_t total = 0;
  for (const Storage& storage : storages) total += shardings[storage.sharding].size();
  return total;
}

std::size_t Plan::chunks() const {
  std::size_t total = 0;
  for (const Storage& storage : storages) total += shardings[storage.sharding].chunks();
  return total;
}

}  // namespace mstore::sharded
