#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "formats/io/held_file.hpp"
#include "os/mapping.hpp"
#include "tensor/backing.hpp"

namespace mstore {

/// A file that is only ever read by system call, so that an I/O fault is an error and not a signal. Each of
/// its bytes has an address all the same, at which nothing can be read.
class UnmappedFile final : public Backing {
 public:
  explicit UnmappedFile(HeldFile file);

  std::string_view addresses() const;
  void fetch(const std::byte* address, std::span<std::byte> out) const override;

  /// The bytes that these addresses stand for, valid until `forget`. For the one thread that parses.
  std::string_view read(std::string_view part);
  void forget();

 private:
  HeldFile file_;
  std::shared_ptr<os::Mapping> addresses_;
  std::deque<std::string> kept_;
  /// What was last read from each offset.
  std::map<std::uint64_t, std::string_view> windows_;
};

}  // namespace mstore
