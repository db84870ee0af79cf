#include "store/open_segments.hpp"

namespace mstore {

std::shared_ptr<const Segment> OpenSegments::get(const Digest& id) {
  constexpr std::size_t most_open = 128;
  const auto open = open_.lock();
  if (const auto found = open->find(id); found != open->end()) return found->second;
  if (open->size() == most_open) open->clear();
  try {
    return (*open)[id] = std::make_shared<Segment>(Segment::open(store_.segment(id), id));
  } catch (const Error& error) {
    return (*open)[id] = std::make_shared<Segment>(Segment::lost(error.what()));
  }
}

}  // namespace mstore
