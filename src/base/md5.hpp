#pragma once

// As in sha256.cpp.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/md5.h>

#include <string>
#include <string_view>

namespace mstore {

/// Only for formats and services that ask for it.
class Md5 {
 public:
  Md5() { MD5_Init(&state_); }

  Md5& add(std::string_view bytes) {
    MD5_Update(&state_, bytes.data(), bytes.size());
    return *this;
  }

  /// Once. The digest's bytes.
  std::string finish() {
    std::string digest(MD5_DIGEST_LENGTH, '\0');
    MD5_Final(reinterpret_cast<unsigned char*>(digest.data()), &state_);
    return digest;
  }

 private:
  MD5_CTX state_{};
};

}  // namespace mstore
