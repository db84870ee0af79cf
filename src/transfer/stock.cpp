#include "transfer/stock.hpp"

#include <algorithm>

#include "base/report.hpp"
#include "base/text.hpp"

namespace mstore {
namespace {

using remote::PieceTable;

constexpr std::size_t usual_most_indexes = 8;
/// No push uploads more for the sake of joining.
constexpr std::uint64_t largest_joined_index = 64 << 20;

}  // namespace

Stock::Stock(const net::Call& call, remote::Client& client, const RemoteNotes* notes, remote::RootPtr root)
    : call_(call),
      client_(client),
      notes_(notes),
      root_(std::move(root)),
      packs_(call, client.backend(), [this](const remote::Pack& pack) {
        if (notes_ != nullptr) notes_->note_upload(*root_, pack);
      }) {
  packs_.set_floor(root_->floor);
  read_indexes();
  if (notes_ != nullptr) read_uploads();
}

void Stock::read_indexes() {
  std::vector<std::optional<PieceTable>> tables(root_->indexes.size());
  call_.together(tables.size(), net::connection_count(16), [&](const net::Call& branch, std::size_t i) {
    try {
      tables[i] = notes_ != nullptr ? notes_->index(branch, root_->indexes[i])
                                    : PieceTable::of_index(remote::Object::fetch(
                                          branch, client_.backend(), remote::Kind::index, root_->indexes[i]));
    } catch (const CorruptError&) {
      // It only spares sending chunks again.
    }
  });
  for (std::size_t i = 0; i < tables.size(); ++i) {
    if (const std::optional<PieceTable>& table = tables[i]) {
      indexes_.emplace_back(root_->indexes[i], *table);
      holdings_.add(*table);
    }
  }
  if (indexes_.size() == tables.size()) return;
  remote::RootPtr latest = root_;
  if (client_.move_on(call_, latest)) throw remote::MissingObject("gc has replaced the remote's indexes");
  report_warning(
      cat("an index of ", quote(client_.location()),
          " is missing or damaged, so chunks that it holds may be sent again; gc writes a new one"));
}

void Stock::read_uploads() {
  std::vector<remote::Pack> packs = notes_->uploads(*root_);
  std::erase_if(packs, [&](const remote::Pack& pack) {
    if (holdings_.packs().contains(pack.key)) noted_.push_back(pack.key);
    return holdings_.packs().contains(pack.key);
  });
  std::vector<std::optional<PieceTable>> tables(packs.size());
  call_.together(packs.size(), net::connection_count(16), [&](const net::Call& branch, std::size_t i) {
    try {
      tables[i] = PieceTable::fetch(branch, client_.backend(), packs[i]);
    } catch (const CorruptError&) {
      notes_->forget_upload(packs[i].key);
    }
  });
  for (std::optional<PieceTable>& table : tables) {
    if (table) take_over({std::move(*table)});
  }
}

void Stock::take_over(std::vector<PieceTable> packs) {
  for (PieceTable& table : packs) {
    const remote::Key key = table.packs()[0].key;
    if (key.stamp < root_->floor) continue;
    if (!holdings_.packs().contains(key)) holdings_.add(uncommitted_.emplace_back(std::move(table)));
  }
}

bool Stock::holds_under(const remote::Root& root) const {
  return root.identity == root_->identity && root.collections == root_->collections;
}

void Stock::own(std::vector<PieceTable> packs) {
  for (PieceTable& table : packs) {
    if (holdings_.packs().contains(table.packs()[0].key)) continue;
    // Its pieces are among the holdings already.
    holdings_.add(table.packs()[0]);
    uncommitted_.push_back(std::move(table));
    new_index_.reset();
  }
}

bool Stock::gather() {
  own(packs_.take_uploaded());
  return !uncommitted_.empty();
}

void Stock::seal() {
  own(packs_.seal());
  gather();
}

void Stock::flush() {
  packs_.flush();
  gather();
}

void Stock::enter_index(const net::Call& call, remote::Root& next, std::span<const Digest> models) {
  const auto is_listed = [&](const remote::Key& key) {
    return std::ranges::count(next.indexes, key, &remote::Reference::key) > 0;
  };
  if (!new_index_) {
    remote::PieceTableBuilder builder;
    for (const PieceTable& table : uncommitted_) builder.add(table);
    for (const Digest& id : models) builder.add_model(id);
    if (builder.empty()) return;

    // Once there are many, the smallest are joined, up to one that outweighs those before it. Each record is
    // then sent again only a few times, however many pushes follow.
    std::vector<remote::Key> replaced;
    std::erase_if(indexes_, [&](const auto& index) { return !is_listed(index.first.key); });
    std::ranges::sort(indexes_, {}, [](const auto& index) { return index.first.size; });
    std::uint64_t joined = 0;
    for (const auto& [reference, table] :
         std::span(indexes_).first(indexes_.size() < usual_most_indexes ? 0 : indexes_.size())) {
      if ((replaced.size() >= 2 && reference.size > joined) || joined + reference.size > largest_joined_index)
        break;
      builder.add(table);
      joined += reference.size;
      replaced.push_back(reference.key);
    }
    const remote::Object object = builder.finish(remote::Kind::index);
    const remote::Reference reference =
        object.upload(call, client_.backend(), remote::Kind::index, next.floor);
    if (notes_ != nullptr) notes_->keep_index(reference.key, object);
    new_index_ = {reference, PieceTable::of_index(object), std::move(replaced)};
  }
  std::erase_if(next.indexes, [&, &replaced = new_index_->replaced](const remote::Reference& index) {
    return std::ranges::count(replaced, index.key) > 0;
  });
  next.indexes.push_back(new_index_->reference);
}

void Stock::committed(const remote::Root& root, bool named) {
  if (new_index_ && std::ranges::count(root.indexes, new_index_->reference) > 0) {
    for (PieceTable& table : std::exchange(uncommitted_, {})) unnamed_.push_back(std::move(table));
    indexes_.emplace_back(new_index_->reference, new_index_->table);
    if (notes_ != nullptr) notes_->drop_other_indexes(root);
  }
  new_index_.reset();
  if (!named || notes_ == nullptr) return;
  for (const PieceTable& table : std::exchange(unnamed_, {})) noted_.push_back(table.packs()[0].key);
  for (const remote::Key& pack : std::exchange(noted_, {})) notes_->forget_upload(pack);
}

std::vector<PieceTable> Stock::own_packs() {
  gather();
  std::vector<PieceTable> all = unnamed_;
  all.insert(all.end(), uncommitted_.begin(), uncommitted_.end());
  return all;
}

}  // namespace mstore
