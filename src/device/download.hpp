#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "device/bus.hpp"
#include "device/bus_thread.hpp"
#include "model/storage_data.hpp"
#include "tensor/far_view.hpp"

namespace mstore::device {

/// A device's arrays, as storages that any threads may read. What they have been told to expect is fetched
/// ahead, a buffer at a time, while the readers hash and write what came before. Any other read fetches just
/// its own bytes. So no more crosses than was expected and read, whatever the order.
///
/// Whichever reader first needs a buffer has the bus called, and waits. Between reads, nothing runs.
class Download : public std::enable_shared_from_this<Download> {
 public:
  explicit Download(std::shared_ptr<InboundBus> bus, const RingShape& shape = {})
      : bus_(std::move(bus)), shape_(shape) {}

  /// The bus's array of this number. It keeps this alive.
  std::shared_ptr<const FarStorage> array(std::uint32_t number, std::uint64_t size);

  /// Of any storages, brings the large ones that lie on devices straight to their positions in `memory`, and
  /// says which those were. The rest are left to be read. If there is one and `pin` is null, this pins all of
  /// `memory` first, and `pin` must then be dropped before that is freed. No thread may be reading meanwhile.
  static std::vector<bool> land(std::span<const StorageData> storages,
                                std::span<const std::uint64_t> positions, std::span<std::byte> memory,
                                std::shared_ptr<void>& pin);

 private:
  class Array;
  enum class Stage : std::uint8_t { waiting, started, arrived, gone };

  struct Trip {
    Cargo cargo;
    Stage stage = Stage::waiting;
    std::size_t buffer = 0;
    /// Rises in the order of starting.
    std::uint64_t turn = 0;
    /// Once every byte has been read, and no reader is at it, it gives up its buffer.
    std::uint64_t unread = 0;
    unsigned readers = 0;
  };
  struct Stowed {
    std::size_t trip;
    std::uint64_t length;
    std::uint64_t position;
  };
  struct Found {
    Trip* trip;
    std::uint64_t length;
    std::uint64_t position;
  };

  void expect(const Piece& range);
  void read(std::uint32_t array, std::uint64_t offset, std::span<std::byte> out);
  void land(std::span<const Piece> ranges, std::span<std::byte> memory);
  void get_buffers(std::unique_lock<std::mutex>& lock);
  void plan();
  Found find(const Piece& wanted, Trip& unplanned);
  void bring(Trip& trip, std::unique_lock<std::mutex>& lock);
  bool start(Trip& trip, std::vector<Bus::Start>& starts);
  void make_room(std::unique_lock<std::mutex>& lock);
  void leave(Trip& trip, std::uint64_t bytes);
  void call_bus(const std::function<void()>& call, std::unique_lock<std::mutex>& lock);

  const std::shared_ptr<InboundBus> bus_;
  BusThread thread_;
  RingShape shape_;

  /// Guards what follows. It is never held while the bus is called, or bytes are copied.
  std::mutex mutex_;
  std::condition_variable changed_;
  /// Of all the arrays.
  std::uint64_t total_size_ = 0;
  /// Not yet packed into trips.
  std::vector<Piece> expected_;
  std::deque<Trip> trips_;
  /// By array and offset.
  std::multimap<std::pair<std::uint32_t, std::uint64_t>, Stowed> stowed_;
  /// The trip after the furthest that has been read from.
  std::size_t ahead_ = 0;
  std::uint64_t turns_ = 0;
  std::vector<std::byte*> buffers_;
  /// For each buffer; null if it is free.
  std::vector<Trip*> holders_;
  bool bus_in_use_ = false;
  /// After this, nothing is known of the buffers.
  std::exception_ptr failure_;
};

}  // namespace mstore::device
