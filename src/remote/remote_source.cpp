#include "remote/remote_source.hpp"

#include <algorithm>
#include <cstring>

#include "remote/remote_model.hpp"
#include "tensor/memory.hpp"

namespace mstore::remote {
namespace {

/// Chunks to fetch, each once however many places want it.
class ChunkSet {
 public:
  explicit ChunkSet(const RemoteManifest& manifest) : manifest_(manifest) {}

  struct Use {
    std::uint32_t storage;
    std::uint64_t index;
  };

  /// Adds the chunks of a range that `is_wanted` by their numbers, but for zeros.
  template <typename IsWanted>
  void add(const Source::Range& range, const IsWanted& is_wanted) {
    const std::uint64_t first = manifest_.catalog.description.storage(range.storage).first_chunk();
    const std::uint64_t end = range.length > 0 ? chunk_count(range.offset + range.length) : 0;
    for (std::uint64_t index = range.offset / chunk_size; index < end; ++index) {
      if (manifest_.is_zero(first + index) || !is_wanted(first + index) ||
          !added_.insert(first + index).second)
        continue;
      const auto [known, fresh] = positions_.try_emplace(manifest_.hashes[first + index], numbers_.size());
      if (fresh) numbers_.push_back(first + index);
      uses_.resize(numbers_.size());
      uses_[known->second].push_back({range.storage, index});
    }
  }
  void add(const Source::Range& range) {
    add(range, [](std::uint64_t) { return true; });
  }

  void fetch(const RemoteModel& model, const char* activity,
             const std::function<void(const Use&, std::span<const std::byte>)>& take,
             const std::function<void(const Use&, const std::string&)>& on_damage = nullptr) const {
    if (numbers_.empty()) return;
    ChunkOrder order{numbers_, [&](std::size_t i, std::span<const std::byte> bytes) {
                       if (Digest::of(bytes) != manifest_.catalog.digests[numbers_[i]]) return false;
                       for (const Use& use : uses_[i]) take(use, bytes);
                       return true;
                     }};
    if (on_damage) {
      order.on_damage = [&](std::size_t i, const std::string& cause) {
        for (const Use& use : uses_[i]) on_damage(use, cause);
      };
    }
    const Call call;
    call.begin(activity);
    model.fetch(call, order);
  }

  std::uint64_t bytes() const {
    std::uint64_t total = 0;
    for (const std::size_t number : numbers_) total += manifest_.lengths[number];
    return total;
  }

 private:
  const RemoteManifest& manifest_;
  std::vector<std::size_t> numbers_;
  std::vector<std::vector<Use>> uses_;
  std::unordered_map<Sha256, std::size_t> positions_;
  std::unordered_set<std::uint64_t> added_;
};

class RemoteSource final : public Source, public std::enable_shared_from_this<RemoteSource> {
 public:
  RemoteSource(const Call& call, std::shared_ptr<Client> client, const Located& located, Mode mode)
      : Source(mode == Mode::readonly ? mode : Mode::private_),
        client_(std::move(client)),
        model_(call, *client_, located),
        description_(manifest().catalog.description) {
    description_.title = located.version.ref();
    memory_.lock()->filled.resize(manifest().hashes.size());
  }

  const Description& description() const override { return description_; }
  std::string format() const override { return "mstore"; }
  Digest id() const override { return manifest().catalog.id; }
  std::optional<std::span<const Digest>> digests() const override { return manifest().catalog.digests; }
  bool is_remote() const override { return true; }

  StorageData data(std::uint32_t storage) const override {
    return {description_.storage(storage).size(), nullptr,
            std::make_shared<Reader>(shared_from_this(), storage)};
  }

  std::optional<FileRange> locate(std::uint32_t, std::uint64_t, std::uint64_t) const override { return {}; }

  Sizes chunk_sizes() const override {
    Sizes sizes;
    std::unordered_set<Sha256> seen;
    for (std::size_t i = 0; i < manifest().hashes.size(); ++i) {
      (manifest().is_zero(i)                      ? sizes.saved_by_zeros
       : seen.insert(manifest().hashes[i]).second ? sizes.stored_bytes
                                                  : sizes.saved_by_equal_chunks) += manifest().lengths[i];
    }
    return sizes;
  }

  Check check(std::span<const std::uint32_t> storages) const override {
    ChunkSet chunks(manifest());
    for (const std::uint32_t storage : storages)
      chunks.add({storage, 0, description_.storage(storage).size()});
    Check result{.bytes = chunks.bytes()};
    chunks.fetch(
        model_, "verifying", [](const ChunkSet::Use&, std::span<const std::byte>) {},
        [&](const ChunkSet::Use& use, const std::string& cause) { result.damaged[use.storage] = cause; });
    return result;
  }

  void fetch(std::span<const Range> ranges) override {
    ChunkSet chunks(manifest());
    {
      const auto memory = memory_.lock();
      for (const Range& range : ranges)
        chunks.add(range, [&](std::uint64_t number) { return !memory->filled[number]; });
    }
    chunks.fetch(model_, "pulling", [&](const ChunkSet::Use& use, std::span<const std::byte> bytes) {
      const std::uint64_t number = description_.storages[use.storage].first_chunk() + use.index;
      // Another thread may have fetched it too, and its views have been written to since.
      const std::lock_guard chunk_lock(chunk_mutexes_[number % chunk_mutexes_.size()]);
      if (memory_.lock()->filled[number]) return;
      std::memcpy(map(use.storage).data + use.index * chunk_size, bytes.data(), bytes.size());
      memory_.lock()->filled[number] = true;
    });
  }

  void stream(std::span<const Range> ranges, const TakeChunk& take) const override {
    ChunkSet chunks(manifest());
    std::unordered_set<std::uint64_t> given;
    std::vector<std::byte> zeros;
    for (const Range& range : ranges) {
      chunks.add(range);
      const std::uint64_t first = description_.storage(range.storage).first_chunk();
      for (auto index = range.offset / chunk_size; index < chunk_count(range.offset + range.length);
           ++index) {
        if (!manifest().is_zero(first + index) || !given.insert(first + index).second) continue;
        zeros.resize(chunk_size);
        take(range.storage, index * chunk_size, zeros);
      }
    }
    chunks.fetch(model_, "pulling", [&](const ChunkSet::Use& use, std::span<const std::byte> bytes) {
      take(use.storage, use.index * chunk_size, bytes);
    });
  }

 private:
  class Reader final : public ByteReader {
   public:
    Reader(std::shared_ptr<const RemoteSource> source, std::uint32_t storage)
        : source_(std::move(source)), storage_(storage) {}
    void read(std::uint64_t offset, std::span<std::byte> out) const override {
      source_->fill(std::array{Read{storage_, offset, out}});
    }

   private:
    std::shared_ptr<const RemoteSource> source_;
    std::uint32_t storage_;
  };

  struct Memory {
    std::unordered_map<std::uint32_t, Buffer> storages;
    /// For each chunk.
    std::vector<bool> filled;
  };

  const RemoteManifest& manifest() const { return model_.manifest(); }

  Buffer map(std::uint32_t storage) override {
    const auto memory = memory_.lock();
    Buffer& buffer = memory->storages[storage];
    // Chunks are as large as huge pages, so those waste little where only some are fetched.
    if (buffer.data == nullptr) buffer = allocate(description_.storage(storage).size(), true);
    return buffer;
  }

  /// From memory where that cannot have been written to, and otherwise from the remote.
  void fill(std::span<const Read> reads) const override {
    for (const Read& read : reads) {
      const auto copy = [&](std::uint64_t index, std::span<const std::byte> chunk) {
        const std::uint64_t begin = std::max(read.offset, index * chunk_size);
        const std::uint64_t end = std::min(read.offset + read.out.size(), index * chunk_size + chunk.size());
        std::ranges::copy(chunk.subspan(begin - index * chunk_size, end - begin),
                          &read.out[begin - read.offset]);
      };
      std::ranges::fill(read.out, std::byte{0});
      ChunkSet chunks(manifest());
      chunks.add({read.storage, read.offset, read.out.size()}, [&](std::uint64_t number) {
        const auto memory = memory_.lock();
        if (mode() != Mode::readonly || !memory->filled[number]) return true;
        const std::uint64_t index = number - description_.storages[read.storage].first_chunk();
        copy(index, {memory->storages[read.storage].data + index * chunk_size, manifest().lengths[number]});
        return false;
      });
      chunks.fetch(model_, "pulling", [&](const ChunkSet::Use& use, std::span<const std::byte> bytes) {
        copy(use.index, bytes);
      });
    }
  }

  void bring_in(std::span<const std::byte>) const override {}
  void give_back(std::span<const std::span<const std::byte>>) const override {}

  const std::shared_ptr<Client> client_;
  const RemoteModel model_;
  Description description_;
  /// Taken before `memory_`.
  std::array<ForkSafeMutex, 16> chunk_mutexes_;
  mutable Guarded<Memory> memory_;
};

}  // namespace

std::shared_ptr<Source> open_remote_source(const Call& call, std::shared_ptr<Client> client,
                                           const Located& located, Mode mode) {
  return std::make_shared<RemoteSource>(call, std::move(client), located, mode);
}

}  // namespace mstore::remote
