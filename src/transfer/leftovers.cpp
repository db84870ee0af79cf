#include "transfer/leftovers.hpp"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <unordered_set>

#include "arena/segment_writer.hpp"
#include "base/text.hpp"

namespace mstore {
namespace {

/// Files are named STAGE.lock and STAGE.SEGMENT.part.
constexpr std::string_view stage_lock_suffix = ".lock";
constexpr std::string_view part_suffix = ".part";

std::vector<SegmentChunk> arrived_chunks(const Context& context, const Segment& segment,
                                         const std::vector<SegmentChunk>& planned) {
  std::vector<std::uint8_t> sound(planned.size());
  std::atomic<std::uint64_t> done = 0;
  context.parallel_for(planned.size(), segment.body_size(), [&](std::size_t i) {
    const auto memory = std::make_unique_for_overwrite<std::byte[]>(planned[i].length);
    sound[i] = segment.read_sound(planned[i].offset, planned[i].digest, {memory.get(), planned[i].length});
    context.report({"resuming", done += planned[i].length, segment.body_size()});
  });
  std::vector<SegmentChunk> arrived;
  for (std::size_t i = 0; i < planned.size(); ++i) {
    if (sound[i] != 0) arrived.push_back(planned[i]);
  }
  return arrived;
}

void adopt(const StoreDirectory& store, const std::string& path, const Digest& id,
           const std::unordered_set<Digest>& wanted) {
  std::vector<SegmentChunk> arrived;
  try {
    const Segment segment = Segment::open(path, id);
    const std::vector<SegmentChunk> planned = segment.read_table();
    if (std::ranges::none_of(planned,
                             [&](const SegmentChunk& chunk) { return wanted.contains(chunk.digest); }))
      return;
    arrived = arrived_chunks(store.context(), segment, planned);
  } catch (const CorruptError&) {
    // Its writer got no further than creating it.
  }
  if (arrived.empty()) return store.file_system().remove(path);

  const os::File file(::open(path.c_str(), O_RDWR | O_CLOEXEC), path);
  // Another user's is left to that user.
  if (file.descriptor() < 0) return;
  cut_segment_down(store.file_system(), file, id, arrived);
  store.file_system().sync(file);
  store.file_system().rename(path, store.segment(id));
}

}  // namespace

LastingStage::LastingStage(const StoreDirectory& store)
    : store_(store), lock_(cat(store.tmp(), "/", name_, stage_lock_suffix)) {
  lock_.acquire(os::FileLock::Kind::exclusive, store.context(), "another pull");
}

LastingStage::~LastingStage() {
  store_.file_system().remove_quietly(lock_.path());
}

os::StagedFile LastingStage::stage(const Digest& segment) const {
  return os::StagedFile::lasting(store_.file_system(),
                                 cat(store_.tmp(), "/", name_, ".", segment.hex(), part_suffix),
                                 store_.segment(segment));
}

void adopt_leftovers(ChangeLock& lock, const Catalog& catalog) {
  const StoreDirectory& store = lock.store();
  std::unordered_set<Digest> wanted;
  for (const std::string& name : os::list_directory(store.tmp())) {
    const std::size_t dot = name.find('.');
    if (!name.ends_with(part_suffix) || dot + part_suffix.size() == name.size()) continue;
    const std::optional<Digest> id =
        Digest::parse(name.substr(dot + 1, name.size() - part_suffix.size() - dot - 1));
    if (!id) continue;
    os::FileLock stage(cat(store.tmp(), "/", name.substr(0, dot), stage_lock_suffix));
    if (!stage.try_acquire(os::FileLock::Kind::exclusive) || !stage.is_intact()) continue;
    if (wanted.empty()) wanted.insert(catalog.digests.begin(), catalog.digests.end());
    adopt(store, cat(store.tmp(), "/", name), *id, wanted);
    store.file_system().remove(stage.path());
  }
}

}  // namespace mstore
