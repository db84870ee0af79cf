#include <algorithm>
#include <cstring>
#include <optional>

#include "coding/coding.hpp"
#include "coding/deltas.hpp"
#include "coding/format.hpp"
#include "coding/paths.hpp"

namespace mstore::coding {
namespace {

bool read_plain(StreamReader& reader, std::span<std::byte> out) {
  const std::byte* bytes = reader.stream(out);
  if (bytes != nullptr && bytes != out.data()) std::memcpy(out.data(), bytes, out.size());
  return bytes != nullptr;
}

bool read_elements(Coding coding, const Job& job, StreamReader& reader, const std::byte* base,
                   std::byte* out) {
  switch (coding) {
    case Coding::planes: return reader.array(out, job.count, job.element.width, job.kernels.join_elements);
    case Coding::sparse_on_zeros: return read_sparse(job, reader, nullptr, out);
    case Coding::sparse: return read_sparse(job, reader, base, out);
    case Coding::grouped: return read_grouped(job, reader, base, out);
    default: return false;
  }
}

}  // namespace

bool decode_with(KernelSet& kernels, std::span<const std::byte> coded, std::span<const std::byte> base,
                 std::span<std::byte> out) {
  if (coded.size() < 2 || coded.size() >= out.size() || out.size() > longest_chunk) return false;
  const auto coding = static_cast<Coding>(coded[0]);
  const bool is_delta = coding == Coding::sparse || coding == Coding::grouped;
  if (base.size() != (is_delta ? out.size() : 0)) return false;

  const Scratch::Loan scratch = Scratch::borrow();
  StreamReader reader(coded.subspan(1), *scratch);
  if (coding == Coding::plain) return read_plain(reader, out) && reader.at_end();

  const auto element = Element::from_stored(*reader.byte());
  if (!element) return false;
  const Job job{*element, out.size() / element->width, kernels(element->width, element->is_float()),
                *scratch};
  const std::span tail = out.subspan(job.size());
  const std::byte* stored_tail = reader.bytes(tail.size());
  if (stored_tail == nullptr) return false;
  std::copy_n(stored_tail, tail.size(), tail.data());
  return read_elements(coding, job, reader, base.data(), out.data()) && reader.at_end();
}

bool decode(std::span<const std::byte> coded, std::span<const std::byte> base, std::span<std::byte> out) {
  return decode_with(fastest_kernels(), coded, base, out);
}

}  // namespace mstore::coding
