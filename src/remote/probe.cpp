#include "remote/probe.hpp"

#include <array>

#include "base/text.hpp"

namespace mstore::remote {
namespace {

/// What the server did wrong, if anything. With two objects, it takes two round trips.
std::string probe_once(const Call& call, Backend& backend, std::span<const std::string> keys) {
  const auto put = [&](const Call& branch, const std::string& key, const std::string& tag) {
    return backend.put_if(branch, key, bytes_of(Digest::random().hex()), tag);
  };
  std::array<std::optional<std::string>, 2> created;
  call.together(2, 2, [&](const Call& branch, std::size_t i) { created[i] = put(branch, keys[i], ""); });
  if (!created[0] || !created[1]) return "refused to create an object that did not exist";
  if (created[0]->empty()) return "gave no ETag";

  std::array<std::string, 3> tags{"", *created[0], *created[1]};
  char& digit = tags[1][tags[1].size() / 2];
  digit = digit == '1' ? '2' : '1';
  std::array<bool, 3> taken{};
  call.together(3, 3, [&](const Call& branch, std::size_t i) {
    taken[i] = put(branch, keys[i / 2], tags[i]).has_value();
  });
  if (taken[0]) return "overwrote an object in spite of If-None-Match";
  if (taken[1]) return "overwrote an object in spite of If-Match";
  return taken[2] ? "" : "refused an If-Match that was right";
}

}  // namespace

std::vector<std::string> probe_conditional_writes(const Call& call, Backend& backend, Stamp floor) {
  constexpr std::size_t most_keys = 8;
  std::vector<std::string> keys;
  std::string fault;
  // A refusal may also be the echo of a lost answer, or a gc's doing.
  do {
    for (int i = 0; i < 2; ++i) keys.push_back(Key::fresh(backend, floor).path(Kind::probe));
    fault = probe_once(call, backend, std::span(keys).last(2));
  } while (fault.starts_with("refused") && keys.size() < most_keys);
  if (fault.empty()) return keys;
  remove_probes(call, backend, keys);
  throw UnsupportedError(cat("the server of ", quote(backend.endpoint()), " ", fault,
                             ", so two writers could lose each other's versions; nothing was changed. Use a ",
                             "service with conditional writes, or push to a folder and copy that"));
}

void remove_probes(const Call& call, Backend& backend, const std::vector<std::string>& keys) {
  try {
    backend.remove(call.in_a_hurry(), keys);
  } catch (const RemoteError&) {
    // A pusher need not be allowed to delete. gc takes them.
  }
}

}  // namespace mstore::remote
