#include "transfer/remote_notes.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "store/hints.hpp"
#include "tensor/memory.hpp"

namespace mstore {
namespace {

struct SeenRoot {
  Digest identity;
  std::uint64_t counter;
};

struct NotedUpload {
  Digest identity;
  remote::Pack pack;
};

template <typename Record>
std::optional<Record> read_record(const std::string& path) {
  const std::optional<std::string> bytes = read_hint(path);
  if (!bytes || bytes->size() != sizeof(Record)) return {};
  return load_unaligned<Record>(bytes->data());
}

template <typename Record>
void write_record(const StoreDirectory& store, const std::string& path, const Record& record) {
  write_hint(store, path, std::as_bytes(std::span(&record, 1)));
}

}  // namespace

RemoteNotes::RemoteNotes(StoreDirectory store, remote::Client& client)
    : store_(std::move(store)),
      client_(client),
      folder_(cat(store_.remotes(), "/", Digest::of(bytes_of(client.location())).hex())) {}

std::string RemoteNotes::path_of(std::string_view folder, const std::string& name) const {
  return cat(folder_, "/", folder, "/", name);
}

remote::RootPtr RemoteNotes::read_root(const net::Call& call) const {
  // Before the root, since another process may note a later one meanwhile.
  const std::optional<SeenRoot> seen = read_record<SeenRoot>(folder_ + "/seen");
  for (int reads = 1;; ++reads) {
    remote::RootPtr root = client_.root(call);
    if (!root || !seen || seen->identity != root->identity || seen->counter <= root->counter) return root;
    if (reads == 3)
      remote::throw_rolled_back(client_.location(), seen->counter, root->counter,
                                cat("delete '", printable(folder_), "'"));
  }
}

void RemoteNotes::note(const remote::Root& root) const {
  const std::optional<SeenRoot> seen = read_record<SeenRoot>(folder_ + "/seen");
  if (!seen || seen->identity != root.identity || seen->counter < root.counter)
    write_record(store_, folder_ + "/seen", SeenRoot{root.identity, root.counter});
}

remote::PieceTable RemoteNotes::index(const net::Call& call, const remote::Reference& reference) const {
  using remote::Object;
  if (const std::optional<std::string> copy = read_hint(path_of("indexes", reference.key.name()))) {
    const Buffer aligned = allocate(copy->size(), true);
    std::ranges::copy(bytes_of(*copy), aligned.data);
    const Object object =
        Object::check(remote::Kind::index, aligned, path_of("indexes", reference.key.name()));
    if (object.sum() == reference.sum) return remote::PieceTable::of_index(object);
  }
  const Object object = Object::fetch(call, client_.backend(), remote::Kind::index, reference);
  remote::PieceTable table = remote::PieceTable::of_index(object);
  keep_index(reference.key, object);
  return table;
}

void RemoteNotes::keep_index(const remote::Key& key, const remote::Object& index) const {
  write_hint(store_, path_of("indexes", key.name()), index.bytes());
}

void RemoteNotes::drop_other_indexes(const remote::Root& root) const {
  for (const std::string& name : list_hints(folder_ + "/indexes")) {
    const auto is_it = [&](const remote::Reference& index) { return index.key.name() == name; };
    if (std::ranges::none_of(root.indexes, is_it))
      store_.file_system().remove_quietly(path_of("indexes", name));
  }
}

void RemoteNotes::note_upload(const remote::Root& root, const remote::Pack& pack) const {
  write_record(store_, path_of("uploads", pack.key.name()), NotedUpload{root.identity, pack});
}

std::vector<remote::Pack> RemoteNotes::uploads(const remote::Root& root) const {
  std::vector<remote::Pack> packs;
  for (const std::string& name : list_hints(folder_ + "/uploads")) {
    const std::optional<NotedUpload> noted = read_record<NotedUpload>(path_of("uploads", name));
    if (noted && noted->identity == root.identity && noted->pack.key.stamp >= root.floor) {
      packs.push_back(noted->pack);
    } else {
      store_.file_system().remove_quietly(path_of("uploads", name));
    }
  }
  return packs;
}

void RemoteNotes::forget_upload(const remote::Key& pack) const {
  store_.file_system().remove_quietly(path_of("uploads", pack.name()));
}

}  // namespace mstore
