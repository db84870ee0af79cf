#include "formats/zip_input.hpp"

#include "formats/refusal.hpp"
#include "model/memory.hpp"

namespace mstore::zip {

Buffer Input::buffer(const Entry& entry) {
  constexpr std::uint64_t most_inflated = std::uint64_t{4} << 30;
  if (!entry.deflated) return file_.buffer(entry.stored);
  if ((inflated_ += entry.size) > most_inflated) {
    throw Unholdable("it passes the limit of ", most_inflated,
                     " bytes on members that must be inflated in memory; zip it again without compression");
  }
  Buffer memory = allocate(entry.size, true);
  reader(entry)->read(0, {memory.data, entry.size});
  return memory;
}

std::shared_ptr<const ByteReader> Input::reader(const Entry& entry) const {
  return inflater(entry, file_.buffer(entry.stored).owner, file_.path());
}

std::string Input::head(const Entry& entry, std::uint64_t length) const {
  if (!entry.deflated) return std::string(entry.stored.substr(0, length));
  std::string bytes(std::min(length, entry.size), '\0');
  reader(entry)->read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

}  // namespace mstore::zip
