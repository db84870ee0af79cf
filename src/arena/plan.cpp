#include "arena/plan.hpp"

#include "arena/budget.hpp"

namespace mstore {

Plan Plan::make(const Catalog& catalog, const std::vector<std::optional<Location>>& held,
                const Environment& environment) {
  const std::vector<ChunkShape> shapes = catalog.shapes();
  std::uint64_t missing = 0;
  for (std::size_t i = 0; i < shapes.size(); ++i) missing += held[i] ? 0 : shapes[i].length();

  Plan plan;
  std::uint64_t filled = 0;
  const auto append = [&](std::size_t number, std::uint64_t alignment) {
    const std::uint32_t length = shapes[number].length();
    missing -= held[number] ? 0 : length;
    if (plan.segments.empty() || segment_is_full(filled, length + missing, environment.segment_size)) {
      plan.segments.push_back({Digest::random()});
      filled = header_size;
    }
    NewSegment& segment = plan.segments.back();
    const std::uint64_t offset = round_up(filled, alignment);
    segment.chunks.push_back({catalog.digests[number], static_cast<std::uint32_t>(offset), length});
    segment.numbers.push_back(number);
    filled = offset + length;
    plan.new_bytes += length;
    return Location{segment.id, offset};
  };
  plan.placement = budget::place(shapes, catalog.digests, held, environment, append);
  return plan;
}

}  // namespace mstore
