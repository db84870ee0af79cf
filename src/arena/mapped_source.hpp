#pragma once

#include <map>
#include <memory>
#include <memory_resource>
#include <unordered_map>
#include <vector>

#include "arena/stored_model.hpp"
#include "model/source.hpp"

namespace mstore {

/// Gives the storages of a stored model their addresses.
///
/// Equal storages share their bytes in the file and must not in memory. So the k-th storage to use a chunk
/// takes it from the k-th private view of the segment, its lane. A lane is mapped in windows, as it is used.
class MappedSource final : public Source {
 public:
  MappedSource(std::shared_ptr<const StoredModel> model, Mode mode);

  const Description& description() const override { return model_->description(); }
  std::string format() const override { return "mstore"; }
  Digest id() const override { return model_->manifest().id(); }
  std::optional<std::span<const Digest>> digests() const override { return model_->manifest().digests(); }
  StorageData data(std::uint32_t storage) const override;
  std::optional<FileRange> locate(std::uint32_t storage, std::uint64_t offset,
                                  std::uint64_t length) const override;
  Sizes chunk_sizes() const override;
  Check check(std::span<const std::uint32_t> storages) const override;

 private:
  Buffer map(std::uint32_t storage) override;
  void fill(std::span<const Read> reads) const override;
  void bring_in(std::span<const std::byte> mapped) const override;
  void give_back(std::span<const std::span<const std::byte>> mapped) const override;

  Buffer in_lane(const ChunkRecord& first, std::uint64_t size, std::uint32_t lane);
  Buffer stitch(std::vector<StoredModel::Run> runs, std::uint64_t size) const;
  os::Access access() const {
    return mode() == Mode::readonly ? os::Access::read_only : os::Access::copy_on_write;
  }

  std::shared_ptr<const StoredModel> model_;

  // Only `map` uses the rest, under the lock of `Source`.
  /// By segment, lane and the offset at which it starts. None lies within another.
  std::map<std::tuple<std::uint16_t, std::uint32_t, std::uint64_t>, std::shared_ptr<os::Mapping>> windows_;
  std::uint64_t bytes_in_windows_ = 0;
  std::uint64_t bytes_handed_out_ = 0;
  std::pmr::monotonic_buffer_resource memory_;
  /// By segment and offset.
  std::pmr::unordered_map<std::uint64_t, std::uint32_t> users_{&memory_};
};

}  // namespace mstore
