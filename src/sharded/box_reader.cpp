#include "sharded/box_reader.hpp"

#include <cstring>
#include <unordered_map>

#include "base/text.hpp"
#include "os/context.hpp"
#include "sharded/box.hpp"

namespace mstore::sharded {
namespace {

constexpr std::uint64_t read_at_once = 8 << 20;

struct Wanted {
  const BoxRead* read;
  TensorRecord record;
  Dims numbers;

  Box box() const { return Box(numbers); }
  /// Its box holds only if the tensor is stored in C order.
  bool is_in_order() const { return is_contiguous(record.shape, record.strides); }
};

/// Copies what a block has of some bytes of its tensor, which begin at `start`.
void copy_overlap(const Wanted& wanted, std::uint64_t start, std::span<const std::byte> bytes) {
  const Box box = wanted.box();
  box.for_each_run(box.before(start), box.before(start + bytes.size()),
                   [&](std::uint64_t own, std::uint64_t position, std::uint64_t length) {
                     std::memcpy(&wanted.read->out[own], &bytes[position - start], length);
                   });
}

void fetch_boxes(const Source& source, std::span<const Wanted> all) {
  const auto number_of = [&](std::uint32_t storage, std::uint64_t offset) {
    return source.description().storage(storage).first_chunk() + offset / chunk_size;
  };
  std::vector<Source::Range> ranges;
  std::unordered_multimap<std::uint64_t, const Wanted*> by_chunk;
  for (const Wanted& wanted : all) {
    const Box box = wanted.box();
    const TensorRecord& record = wanted.record;
    for (std::uint64_t own = 0; own < box.size();) {
      const std::uint64_t offset = record.offset + box.position(own);
      ranges.push_back({record.storage, offset, 1});
      by_chunk.emplace(number_of(record.storage, offset), &wanted);
      own = box.before(std::min(round_up(offset + 1, chunk_size) - record.offset, record.nbytes));
    }
  }
  source.stream(ranges, [&](std::uint32_t storage, std::uint64_t offset, std::span<const std::byte> chunk) {
    for (auto [user, end] = by_chunk.equal_range(number_of(storage, offset)); user != end; ++user) {
      const TensorRecord& record = user->second->record;
      const std::uint64_t first = std::max(offset, record.offset);
      const std::uint64_t last = std::min(offset + chunk.size(), record.offset + record.nbytes);
      copy_overlap(*user->second, first - record.offset, chunk.subspan(first - offset, last - first));
    }
  });
}

/// Fills some of a block's memory from a store, or from a tensor that has strides of its own.
void read_part(Source& source, const Wanted& wanted, std::uint64_t begin, std::span<std::byte> out) {
  const Box box = wanted.box();
  if (wanted.is_in_order() && box.run_length() == box.size())
    return source.read_unchecked(wanted.record.storage, wanted.record.offset + box.position(begin), out);
  const TensorView whole = source.view(wanted.read->entry);
  if (wanted.is_in_order()) {
    return box.for_each_run(begin, begin + out.size(),
                            [&](std::uint64_t own, std::uint64_t position, std::uint64_t length) {
                              std::memcpy(&out[own - begin], whole.data() + position, length);
                            });
  }
  auto offset = static_cast<std::int64_t>(whole.offset());
  for (std::size_t i = 0; i < whole.rank(); ++i)
    offset += wanted.read->offsets[i] * whole.strides()[i] * info(whole.dtype()).size();
  TensorView(whole.buffer(), static_cast<std::uint64_t>(offset), whole.dtype(), wanted.read->lengths,
             whole.strides())
      .read(begin, out);
}

void read_parts(Source& source, std::span<const Wanted> all) {
  std::vector<std::pair<const Wanted*, std::uint64_t>> parts;
  std::uint64_t total = 0;
  for (const Wanted& wanted : all) {
    for (std::uint64_t begin = 0; begin < wanted.read->out.size(); begin += read_at_once)
      parts.emplace_back(&wanted, begin);
    total += wanted.read->out.size();
  }
  const Context context = Context::begin();
  std::atomic<std::uint64_t> done = 0;
  context.parallel_for(parts.size(), total, [&](std::size_t i) {
    const auto& [wanted, begin] = parts[i];
    const std::span<std::byte> rest = wanted->read->out.subspan(begin);
    const std::span<std::byte> out = rest.first(std::min(read_at_once, rest.size()));
    read_part(source, *wanted, begin, out);
    context.report({"reading", done += out.size(), total});
  });
}

}  // namespace

void read_boxes(Source& source, std::span<const BoxRead> reads) {
  const Description& description = source.description();
  std::vector<Wanted> streamed;
  std::vector<Wanted> others;
  for (const BoxRead& read : reads) {
    const TensorRecord record = description.tensor(description.entry(read.entry).tensor());
    const std::string name(description.name(read.entry));
    Wanted wanted{&read, record,
                  Box::numbers_for(name, record.dtype, record.shape, read.offsets, read.lengths)};
    if (wanted.box().size() != read.out.size()) {
      throw ArgumentError(cat("the shard of ", quote(name), " has ", wanted.box().size(),
                              " bytes, and the memory for it ", read.out.size()));
    }
    (source.is_remote() && wanted.is_in_order() ? streamed : others).push_back(std::move(wanted));
  }
  if (!streamed.empty()) fetch_boxes(source, streamed);
  if (source.is_remote()) {
    std::vector<std::uint32_t> entries;
    for (const Wanted& wanted : others) entries.push_back(wanted.read->entry);
    source.fetch_entries(entries);
  }
  read_parts(source, others);
}

}  // namespace mstore::sharded
