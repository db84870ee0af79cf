#include "net/retry.hpp"

#include <algorithm>
#include <charconv>
#include <random>
#include <string>

namespace mstore::net {

bool is_transient(int status) {
  return status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
}

bool Retry::again(const ConnectionError& error) {
  using enum ConnectionError::Kind;
  if (error.kind() == lasting) return false;
  const bool timed_out = error.kind() == connect_timeout || error.kind() == stalled;
  if (timed_out && ++timeouts_ >= 3 && attempts_ == 0) return false;
  return wait(error.kind() == refused ? 5 : 8, {});
}

bool Retry::again(const Response& response) {
  const std::string asked = response.header("retry-after");
  unsigned seconds = 0;
  std::from_chars(asked.data(), asked.data() + asked.size(), seconds);
  return wait(8, std::chrono::seconds(seconds));
}

bool Retry::wait(unsigned usual_attempts, std::chrono::milliseconds at_least) {
  using std::chrono::milliseconds;
  const unsigned attempts = attempts_ > 0 ? attempts_ : usual_attempts;
  if (++failures_ >= (call_.is_in_a_hurry() ? std::min(attempts, 2U) : attempts)) return false;
  const milliseconds limit = patience(call_);
  const milliseconds longest = std::min(milliseconds(50) * (1 << std::min(failures_, 10U)), limit / 3);
  // Seeded anew, or forked workers would all wait alike.
  std::random_device random;
  const milliseconds chosen = longest / 2 + longest * (random() % 512) / 1024;
  call_.pause(std::max(chosen, std::min(at_least, limit)));
  return true;
}

Response send_with_retries(const Client& client, const Call& call, const Request& request,
                           unsigned attempts) {
  for (Retry retry(call, attempts);;) {
    try {
      Response response = client.send(call, request);
      if (!is_transient(response.status) || !retry.again(response)) return response;
    } catch (const ConnectionError& error) {
      if (!retry.again(error)) throw;
    }
  }
}

}  // namespace mstore::net
