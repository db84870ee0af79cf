#include "remote/upkeep/survey.hpp"

#include <mutex>

#include "base/text.hpp"
#include "remote/routes.hpp"

namespace mstore::remote {
namespace {

constexpr unsigned survey_connections = 16;

}  // namespace

void Survey::take(const Root& root, const std::function<bool(const Pack&)>& is_lost) {
  call_.begin("surveying");
  holdings = {};
  indexes_.clear();
  needs_new_index = false;
  read_histories(root);
  read_manifests();
  read_indexes(root);
  read_unlisted_packs(is_lost);
  for (const auto& [key, pack] : holdings.packs()) {
    if (is_lost && is_lost(pack)) holdings.exclude(key);
  }
  mark();
}

std::vector<Piece> Survey::catch_up(const Root& root, const std::function<bool(const Key&)>& is_known) {
  read_histories(root);
  read_manifests();
  read_indexes(root);
  read_unlisted_packs(nullptr);
  std::vector<Piece> gained;
  std::unordered_set<std::uint32_t> marked;
  for (const auto& [name, history] : histories) {
    for (const auto& model : history.models) {
      if (is_known(model.second.manifest.key)) continue;
      for (const std::uint32_t chunk : models.at(model.second.manifest.key).chunks) {
        if (!marked.insert(chunk).second) continue;
        std::ranges::copy(needs_of(chunk, name), std::back_inserter(gained));
      }
    }
  }
  return gained;
}

std::vector<Piece> Survey::needs_of(std::uint32_t chunk, const std::string& name) const {
  if (chunk % 256 == 0) call_.report();
  const std::optional<Route> route = cheapest_route(holdings, chunks_[chunk].first, chunks_[chunk].second);
  if (!route) {
    throw MissingObject(
        cat("a pack that ", quote(name), " needs is missing from ", quote(client_.location()),
            " or cut short, so nothing was deleted; restore it, or remove the versions that verify names"));
  }
  std::vector<Piece> pieces = useful_pieces(holdings, *route);
  pieces.insert(pieces.end(), route->pieces.begin() + 1, route->pieces.end());
  return pieces;
}

void Survey::read_histories(const Root& root) {
  std::erase_if(histories, [&](const auto& known) {
    const auto entry = root.names.find(known.first);
    return entry == root.names.end() || entry->second.history.key != history_keys_[known.first];
  });
  std::vector<std::string> unread;
  for (const auto& entry : root.names) {
    if (!histories.contains(entry.first)) unread.push_back(entry.first);
  }
  std::mutex mutex;
  call_.together(unread.size(), net::connection_count(survey_connections),
                 [&](const Call& branch, std::size_t i) {
                   RemoteHistory history = client_.history(branch, root, unread[i]);
                   const std::lock_guard lock(mutex);
                   histories.emplace(unread[i], std::move(history));
                   history_keys_[unread[i]] = root.names.at(unread[i]).history.key;
                 });
}

void Survey::read_manifests() {
  std::vector<std::pair<Digest, ModelRecord>> unread;
  for (const auto& history : histories) {
    for (const auto& [id, record] : history.second.models) {
      if (!models.contains(record.manifest.key)) unread.emplace_back(id, record);
    }
  }
  std::mutex mutex;
  call_.together(unread.size(), net::connection_count(survey_connections),
                 [&](const Call& branch, std::size_t i) {
                   const auto manifest = client_.manifest(branch, unread[i].first, unread[i].second);
                   Model model{manifest->catalog.description.logical_bytes()};
                   const std::lock_guard lock(mutex);
                   for (const Pack& pack : manifest->pieces.packs())
                     named_packs_[model.packs.emplace_back(pack.key)] = pack;
                   for (std::size_t number = 0; number < manifest->hashes.size(); ++number) {
                     if (manifest->is_zero(number)) continue;
                     const std::pair chunk(manifest->hashes[number], manifest->lengths[number]);
                     const auto [known, fresh] = chunk_positions_.try_emplace(chunk, chunks_.size());
                     if (fresh) chunks_.push_back(chunk);
                     model.chunks.push_back(known->second);
                   }
                   models[unread[i].second.manifest.key] = std::move(model);
                 });
}

void Survey::read_indexes(const Root& root) {
  std::vector<Reference> unread;
  for (const Reference& index : root.indexes) {
    if (!indexes_.contains(index.key)) unread.push_back(index);
  }
  std::mutex mutex;
  call_.together(
      unread.size(), net::connection_count(survey_connections), [&](const Call& branch, std::size_t i) {
        try {
          PieceTable table =
              PieceTable::of_index(Object::fetch(branch, client_.backend(), Kind::index, unread[i]));
          const std::lock_guard lock(mutex);
          holdings.add(std::move(table));
          indexes_.insert(unread[i].key);
        } catch (const CorruptError&) {
          // The packs' own tables say all that it did.
          const std::lock_guard lock(mutex);
          needs_new_index = true;
        }
      });
}

void Survey::read_unlisted_packs(const std::function<bool(const Pack&)>& is_lost) {
  std::vector<Pack> unlisted;
  for (const auto& history : histories) {
    for (const auto& model : history.second.models) {
      for (const Key& key : models.at(model.second.manifest.key).packs) {
        if (holdings.packs().contains(key)) continue;
        const Pack& pack = named_packs_.at(key);
        holdings.add(pack);
        needs_new_index = true;
        if (!is_lost || !is_lost(pack)) unlisted.push_back(pack);
      }
    }
  }
  std::mutex mutex;
  call_.together(unlisted.size(), net::connection_count(survey_connections),
                 [&](const Call& branch, std::size_t i) {
                   PieceTable table = PieceTable::fetch(branch, client_.backend(), unlisted[i]);
                   const std::lock_guard lock(mutex);
                   holdings.add(std::move(table));
                 });
}

void Survey::mark() {
  live.clear();
  raw_bytes = 0;
  // For each chunk that a version has: the only name with it, or null for several.
  std::vector<std::optional<const std::string*>> owners(chunks_.size());
  std::vector<const std::string*> first_owners(chunks_.size());
  for (const auto& [name, history] : histories) {
    for (const auto& model : history.models) {
      for (const std::uint32_t chunk : models.at(model.second.manifest.key).chunks) {
        if (!owners[chunk]) first_owners[chunk] = &name;
        owners[chunk] = first_owners[chunk] == &name ? &name : nullptr;
      }
    }
  }
  for (std::uint32_t chunk = 0; chunk < chunks_.size(); ++chunk) {
    if (!owners[chunk]) continue;
    raw_bytes += chunks_[chunk].second;
    for (const Piece& piece : needs_of(chunk, *first_owners[chunk])) {
      LivePiece& known = live.try_emplace(piece.place(), LivePiece{piece, *owners[chunk]}).first->second;
      if (known.owner != *owners[chunk]) known.owner = nullptr;
    }
  }
  std::size_t listed = 0;
  for (const PieceTable& table : holdings.tables()) listed += table.size();
  // A dead piece may be a damaged one, which no push should share.
  needs_new_index |= listed > live.size();
}

}  // namespace mstore::remote
