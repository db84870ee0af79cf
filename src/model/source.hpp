#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "base/fork.hpp"
#include "model/description.hpp"
#include "model/storage_data.hpp"
#include "mstore/model.hpp"

namespace mstore {

/// A model's description and its bytes, from whatever format. All calls are thread-safe.
class Source {
 public:
  explicit Source(Mode mode) : mode_(mode) {}
  virtual ~Source() = default;

  Mode mode() const { return mode_; }
  virtual const Description& description() const = 0;
  virtual std::string format() const = 0;
  virtual Digest id() const = 0;
  /// The digest of every chunk, if the format records them.
  virtual std::optional<std::span<const Digest>> digests() const = 0;
  /// A storage's bytes as they were saved, whatever has been written to its views. Valid while this lives.
  virtual StorageData data(std::uint32_t storage) const = 0;
  virtual std::optional<FileRange> locate(std::uint32_t storage, std::uint64_t offset,
                                          std::uint64_t length) const = 0;
  virtual Sizes chunk_sizes() const = 0;

  struct Check {
    /// The cause, for each storage that is damaged.
    std::map<std::uint32_t, std::string> damaged;
    std::uint64_t bytes = 0;
  };
  virtual Check check(std::span<const std::uint32_t> storages) const = 0;

  struct Range {
    std::uint32_t storage;
    std::uint64_t offset;
    std::uint64_t length;
  };
  /// Its bytes cross a network, and so are best asked for together.
  virtual bool is_remote() const { return false; }
  /// For a remote one: brings these bytes into the memory that `map` gives. No lock is held meanwhile.
  virtual void fetch(std::span<const Range>) {}
  using TakeChunk =
      std::function<void(std::uint32_t storage, std::uint64_t offset, std::span<const std::byte>)>;
  /// For a remote one: passes on each chunk that the ranges touch, once and on any thread, and keeps none.
  virtual void stream(std::span<const Range>, const TakeChunk&) const {}
  /// Fetches the tensors of these entries.
  void fetch_entries(std::span<const std::uint32_t> entries);

  /// The view for an entry. Its storage is mapped on first use, and stays the same memory afterwards.
  TensorView view(std::uint32_t entry);
  /// As `view`, in writable memory of its own. In `copy` mode, the source keeps no second copy.
  TensorView copy_of(std::uint32_t entry);
  /// As `Model::rows`.
  TensorView rows(std::uint32_t entry, std::int64_t begin, std::int64_t end);
  /// A storage's bytes as `copy` mode reads them: from any offset, with no look at their hashes.
  void read_unchecked(std::uint32_t storage, std::uint64_t offset, std::span<std::byte> out) const {
    fill(std::array{Read{storage, offset, out}});
  }
  /// Makes these storages' memory ready; in `copy` mode that reads them, on all cores.
  void prepare(std::span<const std::uint32_t> storages);
  void prefetch();
  void evict();

 protected:
  /// Memory for a storage that no other shares. Null data means that it must be copied. Calls are serial.
  virtual Buffer map(std::uint32_t storage) = 0;
  struct Read {
    std::uint32_t storage;
    std::uint64_t offset;
    std::span<std::byte> out;
  };
  /// Fills copies; unlike `data`, it need not check hashes.
  virtual void fill(std::span<const Read> reads) const = 0;
  virtual void bring_in(std::span<const std::byte> mapped) const = 0;
  /// `mapped` is every storage that has been mapped.
  virtual void give_back(std::span<const std::span<const std::byte>> mapped) const = 0;

 private:
  struct Slot {
    std::shared_ptr<const void> owner;
    std::byte* data = nullptr;
    bool mapped = false;
  };
  /// Slots come in pages, so that one look-up in a large model allocates little.
  using Page = std::array<Slot, 256>;

  TensorView view_of(std::uint32_t entry, const TensorRecord& record);
  Slot& slot(std::uint32_t storage);
  void prepare_locked(std::span<const std::uint32_t> storages);
  void copy_in(std::span<const std::uint32_t> storages);
  std::vector<std::span<const std::byte>> mapped_ranges();

  const Mode mode_;
  /// Guards `pages_`, and whatever `map` changes.
  ForkSafeMutex mutex_;
  std::vector<std::unique_ptr<Page>> pages_;
};

/// The library's way into a `Model`.
struct ModelAccess {
  static Model make(std::shared_ptr<Source> source, std::optional<Version> version = std::nullopt) {
    Model model;
    model.source_ = std::move(source);
    model.version_ = std::move(version);
    return model;
  }
  static const std::shared_ptr<Source>& source(const Model& model) { return model.source_; }
};

}  // namespace mstore
