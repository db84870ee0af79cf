#include "remote/upkeep/listing.hpp"

#include <array>
#include <mutex>

namespace mstore::remote {

std::map<ObjectName, std::uint64_t> list_objects(const Call& call, Backend& backend) {
  constexpr std::array kinds{Kind::pack, Kind::manifest, Kind::history, Kind::index, Kind::probe};
  std::map<ObjectName, std::uint64_t> sizes;
  std::mutex mutex;
  call.together(kinds.size(), net::connection_count(kinds.size()), [&](const Call& branch, std::size_t i) {
    backend.list(branch, folder_of(kinds[i]), [&](const Listed& object) {
      const std::optional<Key> key = Key::parse(object.key.substr(object.key.find('/') + 1));
      const std::lock_guard lock(mutex);
      if (key) sizes[{kinds[i], *key}] = object.size;
    });
  });
  return sizes;
}

}  // namespace mstore::remote
