#include "coding/scratch.hpp"

#include <algorithm>
#include <atomic>
#include <new>

namespace mstore::coding {
namespace {

// There is no lock for a forked child to inherit. It only loses what other threads had on loan.
constinit std::atomic<Scratch*> idle_scratch[16] = {};

constexpr std::size_t largest_pooled_buffer = 3 << 20;

}  // namespace

std::byte* Buffer::at_least(std::size_t size) {
  if (size > size_ || !bytes_) {
    bytes_ = std::make_unique_for_overwrite<std::byte[]>(size);
    size_ = size;
  }
  return bytes_.get();
}

Scratch::Loan Scratch::borrow() {
  for (auto& slot : idle_scratch) {
    if (Scratch* scratch = slot.exchange(nullptr)) return Loan(scratch);
  }
  return Loan(new Scratch);
}

void Scratch::GiveBack::operator()(Scratch* scratch) const {
  if (std::max({scratch->residuals.size(), scratch->gaps.size(), scratch->frame.size(),
                scratch->rival.size()}) <= largest_pooled_buffer) {
    for (auto& slot : idle_scratch) {
      Scratch* vacant = nullptr;
      if (slot.compare_exchange_strong(vacant, scratch)) return;
    }
  }
  delete scratch;
}

ZSTD_CCtx* Scratch::compressor(Search search) {
  auto& context = compressors_[static_cast<int>(search)];
  if (context) return context.get();
  context.reset(ZSTD_createCCtx());
  if (!context) throw std::bad_alloc();
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_contentSizeFlag, 0);
  if (search == Search::repeats) return context.get();
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_strategy, ZSTD_fast);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_hashLog, 6);
  // A search in steps of a whole block finds nothing, but switches Huffman coding off unless that is insisted
  // on. The setting for it is not among zstd's stable ones, so a release that refuses it searches for runs.
  constexpr ZSTD_cParameter huffman_for_literals = ZSTD_c_experimentalParam5;
  if (search == Search::nothing &&
      ZSTD_isError(ZSTD_CCtx_setParameter(context.get(), huffman_for_literals, 1)) == 0) {
    ZSTD_CCtx_setParameter(context.get(), ZSTD_c_targetLength, ZSTD_BLOCKSIZE_MAX);
  }
  return context.get();
}

ZSTD_DCtx* Scratch::decompressor() {
  if (!decompressor_) decompressor_.reset(ZSTD_createDCtx());
  if (!decompressor_) throw std::bad_alloc();
  return decompressor_.get();
}

}  // namespace mstore::coding
