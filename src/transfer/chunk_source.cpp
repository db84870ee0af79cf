#include "transfer/chunk_source.hpp"

#include <memory>
#include <vector>

#include "model/description.hpp"

namespace mstore {

void ReadingSource::fetch(std::span<const WantedChunk> wanted, ChunkReceiver& receiver) {
  // A batch is no larger than a chunk, so that it is still in the cache when it is hashed and written.
  struct Batch {
    std::size_t first;
    std::size_t end;
    std::uint64_t bytes;
  };
  std::vector<Batch> batches;
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (batches.empty() || batches.back().bytes + wanted[i].length > chunk_size) batches.push_back({i, i, 0});
    ++batches.back().end;
    batches.back().bytes += wanted[i].length;
    total += wanted[i].length;
  }
  receiver.context().parallel_for(batches.size(), total, [&](std::size_t number) {
    const Batch& batch = batches[number];
    const auto memory = std::make_unique_for_overwrite<std::byte[]>(batch.bytes);
    std::vector<ArrivingChunk> chunks;
    std::byte* next = memory.get();
    for (std::size_t i = batch.first; i < batch.end; next += wanted[i++].length) {
      read(wanted[i], {next, wanted[i].length});
      chunks.push_back({i, {next, wanted[i].length}});
    }
    receiver.take(chunks);
  });
}

}  // namespace mstore
