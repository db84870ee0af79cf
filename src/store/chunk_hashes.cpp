#include "store/chunk_hashes.hpp"

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "store/hints.hpp"

namespace mstore {

ChunkHashes::Known& ChunkHashes::known(const Digest& segment) {
  const auto [at, fresh] = segments_.try_emplace(segment);
  Known& found = at->second;
  const std::optional<os::Status> file = fresh ? os::status(store_.segment(segment)) : std::nullopt;
  if (!file) return found;
  found.state = cat(file->size, " ", file->modified, "\n");
  const std::string bytes = read_hint(cat(store_.hashes(), "/", segment.hex())).value_or("");
  if (!bytes.starts_with(found.state)) return found;
  for (std::size_t next = found.state.size(); fits(next, sizeof(Record), bytes.size());
       next += sizeof(Record)) {
    const auto record = load_unaligned<Record>(bytes.data() + next);
    found.records[record.offset] = record;
  }
  return found;
}

std::optional<Sha256> ChunkHashes::find(const Location& place, std::uint32_t length) {
  const std::lock_guard lock(mutex_);
  const auto& records = known(place.segment).records;
  const auto found = records.find(place.offset);
  if (found == records.end() || found->second.length != length) return {};
  return found->second.hash;
}

void ChunkHashes::add(const Location& place, std::uint32_t length, const Sha256& hash) {
  const std::lock_guard lock(mutex_);
  Known& segment = known(place.segment);
  Record& record = segment.records[place.offset];
  segment.grown |= record.hash != hash && !segment.state.empty();
  record = {static_cast<std::uint32_t>(place.offset), length, hash};
}

void ChunkHashes::save() {
  const std::lock_guard lock(mutex_);
  for (auto& [id, segment] : segments_) {
    if (!std::exchange(segment.grown, false)) continue;
    std::string bytes = segment.state;
    for (const auto& record : segment.records) bytes += text_of(std::as_bytes(std::span(&record.second, 1)));
    write_hint(store_, cat(store_.hashes(), "/", id.hex()), bytes_of(bytes));
  }
}

void ChunkHashes::sweep(const StoreDirectory& store) {
  for (const std::string& name : list_hints(store.hashes())) {
    const std::optional<Digest> id = Digest::parse(name);
    if (id && !os::status(store.segment(*id)))
      store.file_system().remove_quietly(cat(store.hashes(), "/", name));
  }
}

}  // namespace mstore
