#include "store/history.hpp"

#include <algorithm>
#include <unordered_map>

#include "base/text.hpp"
#include "mstore/error.hpp"
#include "store/seal.hpp"
#include "store_generated.h"

namespace mstore {
namespace {

static_assert(sizeof(Commit) == sizeof(fb::Commit));

std::uint64_t checksum_of(const Commit& commit) {
  return Digest::of(std::as_bytes(std::span(&commit, 1)).first(offsetof(Commit, checksum))).low;
}

Version untagged_version(const std::string& name, const Commit& commit) {
  using std::chrono::system_clock;
  const auto created =
      std::chrono::duration_cast<system_clock::duration>(std::chrono::nanoseconds(commit.created));
  return {name, commit.number, commit.id.hex(), {}, system_clock::time_point(created), commit.bytes_added};
}

}  // namespace

History History::read(const StoreDirectory& store, const std::string& name) {
  History history = read(store, StoreDirectory::hash_of(name));
  if (!history.is_new() && history.name_ != name) {
    throw ConflictError(
        cat(quote(name), " has the same hash as ", quote(history.name_), "; choose another name"));
  }
  history.name_ = name;
  return history;
}

History History::read(const StoreDirectory& store, const Digest& name_hash) {
  History history(store, store.root());
  std::optional<os::File> file = os::File::open_if_present(store.history(name_hash));
  if (!file) return history;
  const Header header = read_header(*file, magic::history, name_hash.low);
  const Table table(*file, header, false);
  const auto& root = table.root<fb::History>();
  history.name_ = root.name()->str();
  history.counter_ = root.counter();
  for (flatbuffers::uoffset_t i = 0; root.tags() != nullptr && i < root.tags()->size(); ++i) {
    history.tags_.emplace_hint(history.tags_.end(), root.tags()->Get(i)->name()->str(),
                               root.tags()->Get(i)->number());
  }
  history.size_ = (header.table_offset - header_size) / sizeof(Commit);
  history.file_ = std::move(*file);
  return history;
}

History History::in_memory(std::string name, std::string place, std::uint64_t counter,
                           std::vector<Commit> commits, std::map<std::string, std::uint64_t> tags) {
  History history(std::nullopt, std::move(place));
  history.name_ = std::move(name);
  history.counter_ = counter;
  history.tags_ = std::move(tags);
  history.size_ = commits.size();
  history.commits_ = std::move(commits);
  return history;
}

const StoreDirectory& History::store() const {
  if (!store_) throw Error(cat(describe(), " is not a store's history"));
  return *store_;
}

void History::check(const Commit& commit) const {
  if (commit.checksum != checksum_of(commit) || commit.number == 0 || commit.number > counter_) {
    throw_damaged(file_.path(), cat("a version of ", quote(name_), " fails its checksum"));
  }
}

Commit History::at(std::size_t position) const {
  if (commits_) return (*commits_)[position];
  Commit commit;
  file_.read(header_size + position * sizeof(Commit), std::as_writable_bytes(std::span(&commit, 1)));
  check(commit);
  return commit;
}

std::vector<Commit>& History::loaded() {
  if (commits_) return *commits_;
  std::vector<Commit> all;
  all.reserve(size_ + 1);
  all.resize(size_);
  file_.read(header_size, std::as_writable_bytes(std::span(all)));
  for (const Commit& commit : all) check(commit);
  file_ = {};
  return commits_.emplace(std::move(all));
}

std::string History::describe() const {
  return cat(quote(name_), " in ", quote(place_));
}

void History::require() const {
  if (size_ > 0) return;
  if (store_) store_->require();
  std::string hint;
  try {
    if (store_) hint = suggestion(name_, list_names(*store_));
  } catch (const Error&) {
    // Another name's damage is not this call's error.
  }
  throw NotFoundError(cat("there is no model ", describe(), hint));
}

std::optional<Commit> History::numbered(std::uint64_t number) const {
  // Numbers rise by at least one, which narrows the search to a single read where nothing was removed.
  const std::uint64_t later = counter_ - std::min(number, counter_);
  std::size_t low = size_ > later ? size_ - 1 - later : 0;
  std::size_t high = std::min<std::uint64_t>(size_, number);
  while (low < high) {
    const std::size_t middle = low + (high - low) / 2;
    const Commit commit = at(middle);
    if (commit.number == number) return commit;
    commit.number < number ? low = middle + 1 : high = middle;
  }
  return {};
}

Commit History::with_id(const std::string& prefix) {
  std::optional<Commit> found;
  for (const Commit& commit : commits()) {
    if (!commit.id.hex().starts_with(prefix)) continue;
    if (found && found->id != commit.id) {
      throw ConflictError(cat("the id ", prefix, " is ambiguous for ", describe(), ": it starts both ",
                              found->id.hex(), " and ", commit.id.hex(), "; give more digits"));
    }
    found = commit;
  }
  if (!found) throw NotFoundError(cat("no version of ", describe(), " has an id that starts with ", prefix));
  return *found;
}

std::string History::hint_for_tag(const std::string& tag) const {
  if (tag == "latest") return cat("; the newest version is plain ", quote(name_));
  if (tag.find_first_not_of("0123456789") == std::string::npos)
    return cat("; did you mean ", quote(cat(name_, ":v", tag)), "?");
  std::vector<std::string> known;
  for (const auto& item : tags_) known.push_back(item.first);
  const std::string nearest = suggestion(tag, known);
  return known.empty() || !nearest.empty() ? nearest : cat("; it has ", quote_some(known));
}

void History::throw_no_such_seal(const Sha256& seal) const {
  throw NotFoundError(cat("no version of ", describe(), " has the seal ", seal_text(seal)));
}

Commit History::find(const ParsedRef& ref) {
  require();
  if (ref.kind == ParsedRef::Kind::newest) return at(size_ - 1);
  if (ref.kind == ParsedRef::Kind::id_prefix) return with_id(ref.id_prefix);
  if (ref.kind == ParsedRef::Kind::seal) {
    if (const std::optional<Commit> commit = find_sealed(store(), commits(), ref.seal)) return *commit;
    throw_no_such_seal(ref.seal);
  }
  std::uint64_t number = ref.number;
  if (ref.kind == ParsedRef::Kind::tag) {
    if (!tags_.contains(ref.text))
      throw NotFoundError(cat(describe(), " has no tag ", quote(ref.text), hint_for_tag(ref.text)));
    number = tags_.at(ref.text);
  }
  if (const std::optional<Commit> commit = numbered(number)) {
    if (ref.id_prefix.empty() || commit->id.hex().starts_with(ref.id_prefix)) return *commit;
    throw NotFoundError(cat("version ", ref.text, " of ", describe(), " has the id ", commit->id.hex(),
                            ", not ", quote(ref.id_prefix),
                            "; the version asked for may come from another store"));
  }
  const bool in_a_gap = number > 0 && number <= counter_;
  throw NotFoundError(cat(describe(), " has no version ", ref.text,
                          in_a_gap ? ", which was removed or never sent there" : "", "; its newest is v",
                          at(size_ - 1).number));
}

Version History::version(const Commit& commit) const {
  return versions({commit})[0];
}

std::vector<Version> History::versions(const std::vector<Commit>& some) const {
  std::unordered_map<std::uint64_t, std::vector<std::string>> tags_of;
  for (const Commit& commit : some) tags_of[commit.number];
  for (const auto& [tag, number] : tags_) {
    if (const auto found = tags_of.find(number); found != tags_of.end()) found->second.push_back(tag);
  }
  std::vector<Version> all;
  for (const Commit& commit : some) {
    all.push_back(untagged_version(name_, commit));
    all.back().tags = tags_of[commit.number];
  }
  return all;
}

Commit History::append(const Digest& id, std::int64_t created, std::uint64_t bytes_added) {
  std::vector<Commit>& all = loaded();
  Commit commit{++counter_, id, created, bytes_added};
  commit.checksum = checksum_of(commit);
  all.push_back(commit);
  ++size_;
  return commit;
}

Commit History::insert(Commit commit) {
  std::vector<Commit>& all = loaded();
  commit.checksum = checksum_of(commit);
  all.insert(std::ranges::upper_bound(all, commit.number, {}, &Commit::number), commit);
  ++size_;
  return commit;
}

void History::erase(const std::vector<Commit>& doomed) {
  const auto is_doomed = [&](std::uint64_t number) {
    return std::ranges::binary_search(doomed, number, {}, &Commit::number);
  };
  size_ -= std::erase_if(loaded(), [&](const Commit& commit) { return is_doomed(commit.number); });
  std::erase_if(tags_, [&](const auto& tag) { return is_doomed(tag.second); });
}

void History::erase_tag(const std::string& tag) {
  find({name_, ParsedRef::Kind::tag, 0, tag});
  tags_.erase(tag);
}

void History::write() {
  flatbuffers::FlatBufferBuilder out;
  std::vector<flatbuffers::Offset<fb::Tag>> tags;
  for (const auto& [tag, number] : tags_) tags.push_back(fb::CreateTag(out, out.CreateString(tag), number));
  const auto tag_vector = out.CreateVector(tags);
  out.Finish(fb::CreateHistory(out, out.CreateString(name_), counter_, tag_vector));

  const Digest hash = StoreDirectory::hash_of(name_);
  os::StagedFile staged = store().stage(store().history(hash));
  ContainerWriter container(staged, true);
  container.body().lend(std::as_bytes(std::span(commits())));
  container.finish(magic::history, finished_bytes(out), hash.low);
  staged.publish_durably();
}

std::vector<std::string> list_names(const StoreDirectory& store) {
  std::vector<std::string> names;
  for (const Digest& hash : store.name_hashes()) {
    const History history = History::read(store, hash);
    if (history.size() > 0) names.push_back(history.name());
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace mstore
