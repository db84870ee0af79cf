#include "device/upload.hpp"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>
#include <tuple>

#include "base/threads.hpp"
#include "model/arrangement.hpp"
#include "os/mapping.hpp"
#include "tensor/far_view.hpp"
#include "tensor/layout.hpp"

namespace mstore::device {
namespace {

class InOrderReader final : public ByteReader {
 public:
  explicit InOrderReader(TensorView tensor) : tensor_(std::move(tensor)) {}
  void read(std::uint64_t offset, std::span<std::byte> out) const override { tensor_.read(offset, out); }

 private:
  TensorView tensor_;
};

/// Cargo `i` takes buffer `i % count`, once the cargo before it there has arrived.
class Uploader {
 public:
  Uploader(std::span<const StorageData> sources, Bus& bus, const RingShape& shape)
      : sources_(sources), bus_(bus) {
    std::vector<Piece> ranges;
    ranges.reserve(sources.size());
    for (std::uint32_t i = 0; i < sources.size(); ++i) ranges.push_back({i, 0, sources[i].size});
    cargoes_ = pack(ranges, shape);
    unfilled_.resize(cargoes_.size());
    std::uint64_t extent = 0;
    for (std::size_t i = 0; i < cargoes_.size(); ++i) {
      cut_into_jobs(i, shape.job_size);
      extent = std::max(extent, cargoes_[i].extent);
      total_ += cargoes_[i].bytes;
    }
    if (!cargoes_.empty()) buffers_ = bus.buffers(std::min(shape.buffers, cargoes_.size()), extent);
  }

  void run(const Context& context) {
    const unsigned asked = context.environment().threads;
    // More than this many only fight over the memory's bandwidth.
    const std::size_t threads =
        std::min<std::size_t>({asked != 0 ? asked : thread_count(), jobs_.size(), 32});
    std::vector<std::jthread> helpers;
    try {
      while (helpers.size() + 1 < threads) helpers.emplace_back([this] { help(); });
    } catch (const std::system_error&) {
      // At the limit of threads, those that did start do all the work.
    }
    try {
      send_all(context);
    } catch (...) {
      fail();
    }
    helpers.clear();
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct Job {
    std::size_t cargo;
    std::vector<Piece> pieces;
  };

  void cut_into_jobs(std::size_t number, std::uint64_t job_size) {
    std::uint64_t bytes = job_size;
    for (const std::vector<Piece>* pieces : {&cargoes_[number].small, &cargoes_[number].large}) {
      for (const Piece& piece : *pieces) {
        for (std::uint64_t done = 0; done < piece.length; done += job_size) {
          if (bytes >= job_size) {
            jobs_.push_back({number, {}});
            ++unfilled_[number];
            bytes = 0;
          }
          const std::uint64_t length = std::min(job_size, piece.length - done);
          jobs_.back().pieces.push_back({piece.array, piece.offset + done, length, piece.position + done});
          bytes += length;
        }
      }
    }
  }

  void send_all(const Context& context) {
    std::uint64_t sent = 0;
    for (std::size_t i = 0; i < cargoes_.size(); ++i) {
      if (!await_filled(i)) return;
      // Waiting for the one before leaves this one queued, so that the bus never idles.
      const Bus::Start start{i % buffers_.size(), &cargoes_[i]};
      bus_.exchange({&start, 1}, i > 0 ? std::optional((i - 1) % buffers_.size()) : std::nullopt);
      {
        const std::lock_guard lock(mutex_);
        arrived_ = i;
      }
      buffer_freed_.notify_all();
      context.report({"loading", sent += cargoes_[i].bytes, total_});
    }
    if (!cargoes_.empty()) bus_.exchange({}, (cargoes_.size() - 1) % buffers_.size());
  }

  /// False if a helper has failed. This thread takes no later cargo's job, which would hold this one up.
  bool await_filled(std::size_t cargo) {
    std::unique_lock lock(mutex_);
    while (!failure_ && next_ < jobs_.size() && jobs_[next_].cargo == cargo) fill_next(lock);
    cargo_filled_.wait(lock, [&] { return failure_ || unfilled_[cargo] == 0; });
    return !failure_;
  }

  void help() {
    try {
      std::unique_lock lock(mutex_);
      while (!failure_ && next_ < jobs_.size()) {
        jobs_[next_].cargo < arrived_ + buffers_.size() ? fill_next(lock) : buffer_freed_.wait(lock);
      }
    } catch (...) {
      fail();
    }
  }

  void fill_next(std::unique_lock<std::mutex>& lock) {
    const Job& job = jobs_[next_++];
    lock.unlock();
    for (const Piece& piece : job.pieces) {
      const StorageData& source = sources_[piece.array];
      // One call in place of a fault for every few pages.
      if (!source.reader && piece.length >= (128 << 10))
        os::populate({source.address + piece.offset, piece.length});
      source.read(piece.offset, {buffers_[job.cargo % buffers_.size()] + piece.position, piece.length});
    }
    lock.lock();
    if (--unfilled_[job.cargo] == 0) cargo_filled_.notify_one();
  }

  void fail() {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    buffer_freed_.notify_all();
    cargo_filled_.notify_all();
  }

  std::span<const StorageData> sources_;
  Bus& bus_;
  std::vector<Cargo> cargoes_;
  std::vector<Job> jobs_;
  std::vector<std::byte*> buffers_;
  std::uint64_t total_ = 0;

  /// Guards what follows.
  std::mutex mutex_;
  std::condition_variable buffer_freed_;
  std::condition_variable cargo_filled_;
  /// The first job that no thread has taken.
  std::size_t next_ = 0;
  /// For each cargo, its jobs that are not done.
  std::vector<std::size_t> unfilled_;
  /// The cargoes before this one are on the device.
  std::size_t arrived_ = 0;
  std::exception_ptr failure_;
};

}  // namespace

Layout::Layout(std::span<const TensorView* const> leaves) {
  // torch has no negative strides.
  std::map<std::tuple<const void*, DType, Dims, Dims>, TensorView> turned;
  std::vector<const TensorView*> forward(leaves.begin(), leaves.end());
  for (const TensorView*& leaf : forward) {
    const FarView* far = far_view_of(*leaf);
    const TensorView& lying = far != nullptr && far->placed ? *far->placed : *leaf;
    if (std::ranges::none_of(lying.strides(), [](std::int64_t stride) { return stride < 0; })) continue;
    const auto in_order =
        TensorView::deferred(leaf->dtype(), leaf->shape(), std::make_shared<InOrderReader>(*leaf));
    leaf = &turned.try_emplace({lying.data(), lying.dtype(), lying.shape(), lying.strides()}, in_order)
                .first->second;
  }
  Arrangement arrangement = arrange(forward);
  tensors.reserve(arrangement.tensors.size());
  for (const Arrangement::Tensor& tensor : arrangement.tensors) {
    tensors.push_back(
        {tensor.storage, tensor.offset,
         tensor.strides != nullptr ? *tensor.strides : contiguous_strides(tensor.view->shape())});
  }
  tensor_of_leaf = std::move(arrangement.tensor_of_leaf);
  arrays = std::move(arrangement.storages);
}

StorageData elements_of(const TensorView& tensor) {
  if (!tensor.reader() && tensor.contiguous()) return {tensor.nbytes(), tensor.data(), nullptr};
  return {tensor.nbytes(), nullptr, std::make_shared<InOrderReader>(tensor)};
}

void upload(std::span<const StorageData> sources, Bus& bus, const Context& context, const RingShape& shape) {
  Uploader(sources, bus, shape).run(context);
}

}  // namespace mstore::device
