#include "net/curl.hpp"

#include <dlfcn.h>

#include <cstdint>

#include "base/fork.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore::net {
namespace {

[[noreturn]] void fail_to_load(std::string_view cause) {
  throw UnsupportedError(cat("reaching another machine needs libcurl.so.4, which cannot be loaded (",
                             printable(cause),
                             "); install it, as with 'apt-get install libcurl4' or 'dnf install libcurl'"));
}

Curl load_curl() {
  void* const library = ::dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail_to_load(::dlerror());
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(::dlsym(library, name));
    if (function == nullptr) fail_to_load(cat("it lacks ", name));
  };
  Curl curl{};
  find(curl.easy_init, "curl_easy_init");
  find(curl.easy_cleanup, "curl_easy_cleanup");
  find(curl.easy_reset, "curl_easy_reset");
  find(curl.easy_setopt, "curl_easy_setopt");
  find(curl.easy_getinfo, "curl_easy_getinfo");
  find(curl.easy_strerror, "curl_easy_strerror");
  find(curl.multi_init, "curl_multi_init");
  find(curl.multi_cleanup, "curl_multi_cleanup");
  find(curl.multi_add_handle, "curl_multi_add_handle");
  find(curl.multi_remove_handle, "curl_multi_remove_handle");
  find(curl.multi_perform, "curl_multi_perform");
  find(curl.multi_wait, "curl_multi_wait");
  find(curl.multi_info_read, "curl_multi_info_read");
  find(curl.slist_append, "curl_slist_append");
  find(curl.slist_free_all, "curl_slist_free_all");

  // OpenSSL would free its state at exit, under threads that are still inside a request.
  constexpr std::uint64_t no_atexit = 0x80000;
  if (void* const start_openssl = ::dlsym(library, "OPENSSL_init_crypto"))
    reinterpret_cast<int (*)(std::uint64_t, const void*)>(start_openssl)(no_atexit, nullptr);

  decltype(&curl_global_init) global_init = nullptr;
  find(global_init, "curl_global_init");
  if (const CURLcode code = global_init(CURL_GLOBAL_DEFAULT); code != CURLE_OK)
    fail_to_load(curl.easy_strerror(code));
  return curl;
}

}  // namespace

const Curl& Curl::get() {
  // A child must not inherit the static's guard while it is taken.
  const HoldOffFork hold;
  static const Curl curl = load_curl();
  return curl;
}

}  // namespace mstore::net
