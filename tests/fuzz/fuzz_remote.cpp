// Parses one table of a remote, whose first byte says which, behind a header that is made right for it.

#include <cstring>

#include "base/text.hpp"
#include "remote/history.hpp"
#include "remote/manifest.hpp"
#include "remote/root.hpp"
#include "remote/routes.hpp"
#include "store/history_edits.hpp"
#include "tensor/memory.hpp"

namespace mstore::remote {
namespace {

Object with_header(Kind kind, std::span<const std::uint8_t> table) {
  const Buffer bytes = allocate(48 + table.size(), false);
  const std::array<std::uint32_t, 2> version_and_kind{1, static_cast<std::uint32_t>(kind)};
  std::ranges::copy(bytes_of("MSREMOTE"), bytes.data);
  std::memcpy(bytes.data + 40, version_and_kind.data(), 8);
  std::ranges::copy(std::as_bytes(table), bytes.data + 48);
  std::memcpy(bytes.data + 8, Sha256::of({bytes.data + 40, bytes.size - 40}).bytes.data(), 32);
  return Object::check(kind, bytes, "input");
}

void use_pieces(const PieceTable& table) {
  Holdings holdings;
  holdings.add(table);
  for (std::size_t i = 0; i < table.size(); ++i) {
    const Piece piece = table.at(i);
    if (const auto route = cheapest_route(holdings, piece.hash, piece.raw_length))
      useful_pieces(holdings, *route);
  }
  PieceTableBuilder builder;
  builder.add(table);
  builder.finish(Kind::index);
}

void use(Kind kind, const Object& object) {
  if (kind == Kind::root) {
    Root::decode(object).encode();
  } else if (kind == Kind::history) {
    RemoteHistory history = RemoteHistory::decode(object, "m", "input");
    edit::log(history.versions);
    edit::promote(history.versions, parse_ref("m"), "live", {});
    edit::prune(history.versions, 1, {.older_than = std::chrono::hours(1)});
    edit::rollback(history.versions, "live");
    history.encode();
  } else if (kind == Kind::manifest) {
    const RemoteManifest manifest = RemoteManifest::decode(object);
    manifest.seal();
    use_pieces(manifest.pieces);
  } else {
    use_pieces(PieceTable::of_index(object));
  }
}

}  // namespace
}  // namespace mstore::remote

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const auto kind = static_cast<mstore::remote::Kind>(data[0] % 4);
  try {
    mstore::remote::use(kind, mstore::remote::with_header(kind, {data + 1, size - 1}));
  } catch (const mstore::Error&) {
    return 0;
  }
  return 0;
}
