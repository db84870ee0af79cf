#include "base/sha256.hpp"

// These calls link a few kilobytes of OpenSSL, where their successors would link megabytes.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

namespace mstore {
namespace {

constexpr std::string_view sha256_digits = "0123456789abcdef";

}  // namespace

Sha256 Sha256::of(std::span<const std::byte> data) {
  return Sha256Stream().add(data).finish();
}

std::optional<Sha256> Sha256::parse(std::string_view hex) {
  Sha256 sum;
  if (hex.size() != 2 * sum.bytes.size() || hex.find_first_not_of(sha256_digits) != std::string_view::npos)
    return {};
  for (std::size_t i = 0; i < sum.bytes.size(); ++i) {
    sum.bytes[i] =
        static_cast<std::uint8_t>(sha256_digits.find(hex[2 * i]) * 16 + sha256_digits.find(hex[2 * i + 1]));
  }
  return sum;
}

std::string Sha256::hex() const {
  std::string text;
  for (const std::uint8_t byte : bytes) (text += sha256_digits[byte / 16]) += sha256_digits[byte % 16];
  return text;
}

Sha256Stream::Sha256Stream() {
  static_assert(sizeof(SHA256_CTX) <= sizeof state_);
  SHA256_Init(reinterpret_cast<SHA256_CTX*>(state_.data()));
}

Sha256Stream& Sha256Stream::add(std::span<const std::byte> data) {
  SHA256_Update(reinterpret_cast<SHA256_CTX*>(state_.data()), data.data(), data.size());
  return *this;
}

Sha256 Sha256Stream::finish() {
  Sha256 sum;
  SHA256_Final(sum.bytes.data(), reinterpret_cast<SHA256_CTX*>(state_.data()));
  return sum;
}

}  // namespace mstore
