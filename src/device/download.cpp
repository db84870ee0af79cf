#include "device/download.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>
#include <utility>

#include "base/parallel.hpp"

namespace mstore::device {

class Download::Array final : public FarStorage {
 public:
  Array(std::shared_ptr<Download> download, std::uint32_t number, std::uint64_t size)
      : FarStorage(size), download_(std::move(download)), number_(number) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    download_->read(number_, offset, out);
  }
  void expect(std::uint64_t offset, std::uint64_t length) const override {
    download_->expect({number_, offset, length});
  }

  Download& download() const { return *download_; }
  std::uint32_t number() const { return number_; }

 private:
  std::shared_ptr<Download> download_;
  std::uint32_t number_;
};

std::shared_ptr<const FarStorage> Download::array(std::uint32_t number, std::uint64_t size) {
  const std::lock_guard lock(mutex_);
  total_size_ += size + piece_alignment;
  return std::make_shared<Array>(shared_from_this(), number, size);
}

void Download::expect(const Piece& range) {
  const std::lock_guard lock(mutex_);
  expected_.push_back(range);
}

void Download::read(std::uint32_t array, std::uint64_t offset, std::span<std::byte> out) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !buffers_.empty() || !bus_in_use_; });
  if (failure_) std::rethrow_exception(failure_);
  if (buffers_.empty()) get_buffers(lock);
  plan();
  while (!out.empty()) {
    Trip unplanned;
    const auto [trip, length, position] = find({array, offset, out.size()}, unplanned);
    ++trip->readers;
    bring(*trip, lock);
    lock.unlock();
    std::memcpy(out.data(), buffers_[trip->buffer] + position, length);
    lock.lock();
    leave(*trip, length);
    offset += length;
    out = out.subspan(length);
  }
}

std::vector<bool> Download::land(std::span<const StorageData> storages,
                                 std::span<const std::uint64_t> positions, std::span<std::byte> memory,
                                 std::shared_ptr<void>& pin) {
  std::vector<bool> landed(storages.size());
  std::map<Download*, std::vector<Piece>> by_device;
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < storages.size(); ++i) {
    const auto* range = dynamic_cast<const FarRange*>(storages[i].reader.get());
    const auto* array = range != nullptr ? dynamic_cast<const Array*>(range->storage.get()) : nullptr;
    if (array == nullptr || storages[i].size <= array->download().shape_.largest_small) continue;
    by_device[&array->download()].push_back({array->number(), range->offset, storages[i].size, positions[i]});
    landed[i] = true;
    total += storages[i].size;
  }
  for (const auto& device : by_device) {
    if (pin) break;
    std::unique_lock lock(device.first->mutex_);
    device.first->call_bus([&] { pin = device.first->bus_->pin(memory); }, lock);
  }
  // Each device has a bus of its own.
  parallel_for(by_device.size(), total, [&](std::size_t i) {
    const auto& [download, ranges] = *std::next(by_device.begin(), static_cast<std::ptrdiff_t>(i));
    download->land(ranges, memory);
  });
  return landed;
}

void Download::land(std::span<const Piece> ranges, std::span<std::byte> memory) {
  std::set<std::pair<std::uint32_t, std::uint64_t>> starts;
  std::vector<Piece> pieces;
  for (const auto& [array, offset, length, position] : ranges) {
    starts.emplace(array, offset);
    // A piece that must be gathered takes as much of the device's memory.
    for (std::uint64_t done = 0; done < length; done += shape_.buffer_size)
      pieces.push_back({array, offset + done, std::min(shape_.buffer_size, length - done), position + done});
  }
  std::unique_lock lock(mutex_);
  std::erase_if(expected_, [&](const Piece& range) { return starts.contains({range.array, range.offset}); });
  call_bus([&] { bus_->copy_into(memory, pieces); }, lock);
}

/// No more than the job needs, since pinning memory is slow. If it has yet to say, it may need anything.
void Download::get_buffers(std::unique_lock<std::mutex>& lock) {
  std::uint64_t total = expected_.empty() ? total_size_ : 0;
  for (const Piece& range : expected_) total += range.length + piece_alignment;
  shape_.buffer_size = std::min(shape_.buffer_size, std::bit_ceil(std::max(total, shape_.job_size)));
  std::vector<std::byte*> buffers;
  const std::size_t count = total > shape_.buffer_size ? shape_.buffers : 2;
  call_bus([&] { buffers = bus_->buffers(count, shape_.buffer_size); }, lock);
  buffers_ = std::move(buffers);
  holders_.resize(count);
}

void Download::plan() {
  for (Cargo& cargo : pack(std::exchange(expected_, {}), shape_)) {
    for (const std::vector<Piece>* pieces : {&cargo.small, &cargo.large}) {
      for (const Piece& piece : *pieces)
        stowed_.emplace(std::pair(piece.array, piece.offset),
                        Stowed{trips_.size(), piece.length, piece.position});
    }
    const std::uint64_t bytes = cargo.bytes;
    trips_.push_back({.cargo = std::move(cargo), .unread = bytes});
  }
}

/// Where the first of these bytes are. A range that is expected twice, as a tie is in a format that has none,
/// is stowed twice.
Download::Found Download::find(const Piece& wanted, Trip& unplanned) {
  if (const auto after = stowed_.upper_bound({wanted.array, wanted.offset}); after != stowed_.begin()) {
    const auto [array, start] = std::prev(after)->first;
    for (auto each = stowed_.lower_bound({array, start}); array == wanted.array && each != after; ++each) {
      const Stowed& stowed = each->second;
      const std::uint64_t skipped = wanted.offset - start;
      if (skipped >= stowed.length || trips_[stowed.trip].stage == Stage::gone) continue;
      ahead_ = std::max(ahead_, stowed.trip + 1);
      return {&trips_[stowed.trip], std::min(wanted.length, stowed.length - skipped),
              stowed.position + skipped};
    }
  }
  const std::uint64_t length = std::min(wanted.length, shape_.buffer_size);
  unplanned.cargo = {{}, {{wanted.array, wanted.offset, length, 0}}, length, length};
  unplanned.unread = length;
  return {&unplanned, length, 0};
}

void Download::bring(Trip& trip, std::unique_lock<std::mutex>& lock) {
  while (!failure_ && trip.stage != Stage::arrived) {
    if (bus_in_use_) {
      changed_.wait(lock);
      continue;
    }
    std::vector<Bus::Start> starts;
    if (trip.stage == Stage::waiting && !start(trip, starts)) {
      make_room(lock);
      continue;
    }
    for (std::size_t next = ahead_; next < std::min(trips_.size(), ahead_ + buffers_.size()); ++next) {
      if (trips_[next].stage == Stage::waiting && !start(trips_[next], starts)) break;
    }
    call_bus([&] { bus_->exchange(starts, trip.buffer); }, lock);
    trip.stage = Stage::arrived;
  }
  if (failure_) std::rethrow_exception(failure_);
}

/// False if no buffer is free.
bool Download::start(Trip& trip, std::vector<Bus::Start>& starts) {
  const auto vacant = std::ranges::find(holders_, nullptr);
  if (vacant == holders_.end()) return false;
  *vacant = &trip;
  trip.buffer = static_cast<std::size_t>(vacant - holders_.begin());
  trip.stage = Stage::started;
  trip.turn = ++turns_;
  starts.push_back({trip.buffer, &trip.cargo});
  return true;
}

/// Waits for a reader to finish with a buffer. If there is none, then nobody wants the bytes that hold the
/// buffers just now, and the oldest go.
void Download::make_room(std::unique_lock<std::mutex>& lock) {
  if (std::ranges::any_of(holders_, [](const Trip* holder) { return holder->readers > 0; }))
    return changed_.wait(lock);
  Trip& oldest = *std::ranges::min(holders_, {}, &Trip::turn);
  if (std::exchange(oldest.stage, Stage::gone) == Stage::started)
    call_bus([&] { bus_->exchange({}, oldest.buffer); }, lock);
  holders_[oldest.buffer] = nullptr;
}

void Download::leave(Trip& trip, std::uint64_t bytes) {
  trip.unread -= std::min(trip.unread, bytes);
  if (--trip.readers > 0) return;
  if (trip.unread == 0) {
    trip.stage = Stage::gone;
    holders_[trip.buffer] = nullptr;
  }
  changed_.notify_all();
}

void Download::call_bus(const std::function<void()>& call, std::unique_lock<std::mutex>& lock) {
  bus_in_use_ = true;
  lock.unlock();
  std::exception_ptr failure;
  try {
    thread_.run(call);
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  bus_in_use_ = false;
  changed_.notify_all();
  if (failure) std::rethrow_exception(failure_ = failure);
}

}  // namespace mstore::device
