#include "hub/listing.hpp"

// As in base/sha256.cpp.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <vector>

#include "base/sha256.hpp"
#include "base/text.hpp"
#include "hub/address.hpp"
#include "os/file.hpp"
#include "tree/names.hpp"

namespace mstore::hub {
namespace {

template <typename Take>
void read_through(const os::File& file, std::uint64_t size, const net::Call& call, const Take& take) {
  std::vector<std::byte> buffer(std::min<std::uint64_t>(size, 1 << 20));
  for (std::uint64_t offset = 0; offset < size; offset += buffer.size()) {
    const std::span<std::byte> part = std::span(buffer).first(std::min(buffer.size(), size - offset));
    file.read(offset, part);
    take(part);
    call.report();
  }
}

std::string git_hash_of(const os::File& file, std::uint64_t size, const net::Call& call) {
  SHA_CTX state;
  SHA1_Init(&state);
  const std::string header = cat("blob ", size);
  SHA1_Update(&state, header.c_str(), header.size() + 1);
  read_through(file, size, call,
               [&](std::span<std::byte> part) { SHA1_Update(&state, part.data(), part.size()); });
  Sha256 padded;
  SHA1_Final(padded.bytes.data(), &state);
  return padded.hex().substr(0, std::size_t{2} * SHA_DIGEST_LENGTH);
}

}  // namespace

bool File::has_hash() const {
  return is_git_hash(hash) || Sha256::parse(hash);
}

bool File::is_at(const std::string& path, const net::Call& call) const {
  const std::optional<os::File> file = os::File::open_if_present(path);
  if (!file || file->status().size != size) return false;
  if (is_git_hash(hash)) return git_hash_of(*file, size, call) == hash;
  Sha256Stream sum;
  read_through(*file, size, call, [&](std::span<std::byte> part) { sum.add(part); });
  return sum.finish().hex() == hash;
}

bool is_safe_file_name(const std::string& path) {
  if (!is_safe_relative_path(path) || !is_utf8(path) || path.size() > PATH_MAX / 2) return false;
  return std::ranges::all_of(std::filesystem::path(path), [](const std::filesystem::path& part) {
    return part.native().size() <= NAME_MAX;
  });
}

}  // namespace mstore::hub
