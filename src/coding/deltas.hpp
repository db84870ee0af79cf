#pragma once

#include <cstddef>

#include "coding/element.hpp"
#include "coding/kernels.hpp"
#include "coding/sample.hpp"
#include "coding/scratch.hpp"
#include "coding/streams.hpp"

// The bodies of the codings that take a base. In reading, `base` and `elements` may be the same memory.
namespace mstore::coding {

/// What coding one chunk's whole elements takes, in either direction.
struct Job {
  Element element;
  std::size_t count;
  const Kernels& kernels;
  Scratch& scratch;

  std::size_t size() const { return count * element.width; }
};

/// A null base is of zeros. False, with nothing written, if more than `most` elements differ.
bool write_sparse(const Job& job, const std::byte* elements, const std::byte* base, std::size_t most,
                  Search search, StreamWriter& writer);
bool read_sparse(const Job& job, StreamReader& reader, const std::byte* base, std::byte* elements);

void write_grouped(const Job& job, const std::byte* elements, const std::byte* base, const Sample& of_base,
                   StreamWriter& writer);
bool read_grouped(const Job& job, StreamReader& reader, const std::byte* base, std::byte* elements);

}  // namespace mstore::coding
