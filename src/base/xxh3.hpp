#pragma once

#include <cstddef>
#include <cstdint>

// xxh3.cpp is compiled once for each instruction set. It uses no inline C++ from elsewhere, which the
// linker could pick in its AVX2 form for the whole program.
namespace mstore {

void xxh3_baseline(const void* data, std::size_t size, std::uint64_t* low, std::uint64_t* high);
void xxh3_avx2(const void* data, std::size_t size, std::uint64_t* low, std::uint64_t* high);

}  // namespace mstore
