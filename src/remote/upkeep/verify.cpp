#include <algorithm>
#include <mutex>
#include <set>

#include "base/text.hpp"
#include "remote/remote_model.hpp"
#include "remote/upkeep/upkeep.hpp"

namespace mstore::remote {
namespace {

constexpr unsigned verify_connections = 16;

/// Versions that have one manifest.
struct Subject {
  Located located;
  std::vector<std::string> refs;
};

/// Reads all that one root leads to. A chunk that many versions share is decoded once.
class RemoteVerifier {
 public:
  RemoteVerifier(const Call& call, Client& client)
      : call_(call), client_(client), backend_(client.backend()) {}

  VerifyReport run(const Root& root, const std::optional<ParsedRef>& ref) {
    call_.begin("verifying");
    for (const auto& entry : root.names) {
      if (!ref) guarded({}, [&] { add_versions(client_.history(call_, root, entry.first)); });
    }
    if (ref) guarded({}, [&] { add(client_.locate(call_, root, *ref)); });

    for (std::size_t first = 0; first < subjects_.size(); first += verify_connections)
      check_batch(std::span(subjects_).subspan(
          first, std::min<std::size_t>(verify_connections, subjects_.size() - first)));
    check_other_pieces();
    check_tables();
    for (const Reference& index : ref ? std::vector<Reference>() : root.indexes) check_index(index);
    for (const Root::Retired& retired : ref ? std::vector<Root::Retired>() : root.retired)
      check_index(retired.index);

    for (Damage& damage : report_.damaged) {
      // Shorter first, so that v9 comes before v10.
      std::ranges::sort(damage.versions, {}, [](const std::string& name) {
        return std::pair<std::size_t, std::string_view>(name.size(), name);
      });
      damage.versions.erase(std::unique(damage.versions.begin(), damage.versions.end()),
                            damage.versions.end());
    }
    return std::move(report_);
  }

 private:
  template <typename Work>
  void guarded(const std::vector<std::string>& refs, const Work& work) {
    try {
      work();
    } catch (const VersionGone&) {
      // It no longer matters.
    } catch (const CorruptError& error) {
      note({"", refs, error.what()});
    }
  }

  void note(const Damage& damage) {
    const std::lock_guard lock(mutex_);
    const auto [known, fresh] = findings_.try_emplace({damage.tensor, damage.cause}, report_.damaged.size());
    if (fresh) report_.damaged.push_back({damage.tensor, {}, damage.cause});
    std::vector<std::string>& versions = report_.damaged[known->second].versions;
    versions.insert(versions.end(), damage.versions.begin(), damage.versions.end());
  }

  void add_versions(RemoteHistory history) {
    const std::vector<Commit>& commits = history.versions.commits();
    const std::vector<Version> versions = history.versions.versions(commits);
    for (std::size_t i = 0; i < commits.size(); ++i)
      add({versions[i], commits[i], history.models.at(commits[i].id)});
  }

  void add(const Located& located) {
    const auto [known, fresh] = positions_.try_emplace(located.record.manifest.key, subjects_.size());
    if (fresh) subjects_.push_back({located});
    subjects_[known->second].refs.push_back(located.version.ref());
  }

  void check_batch(std::span<const Subject> batch) {
    std::vector<std::unique_ptr<RemoteModel>> models(batch.size());
    call_.together(
        batch.size(), net::connection_count(verify_connections), [&](const Call& branch, std::size_t i) {
          guarded(batch[i].refs,
                  [&] { models[i] = std::make_unique<RemoteModel>(branch, client_, batch[i].located); });
        });
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if (models[i]) guarded(batch[i].refs, [&] { check_model(*models[i], batch[i]); });
    }
  }

  void check_model(const RemoteModel& model, const Subject& subject) {
    const RemoteManifest& manifest = model.manifest();
    // Racing pushers may have left two copies of a chunk.
    const auto name_of = [&](std::size_t number) {
      std::vector<Piece> pieces;
      manifest.pieces.find(manifest.hashes[number], pieces);
      return std::tuple(manifest.hashes[number], manifest.catalog.digests[number], pieces.at(0).place());
    };
    std::vector<std::size_t> unchecked;
    std::set<Sha256> listed;
    for (std::size_t number = 0; number < manifest.hashes.size(); ++number) {
      if (!manifest.is_zero(number) && !verdicts_.contains(name_of(number)) &&
          listed.insert(manifest.hashes[number]).second)
        unchecked.push_back(number);
    }
    std::vector<std::string> causes(unchecked.size());
    model.fetch(call_, {.chunks = unchecked,
                        .take =
                            [&](std::size_t i, std::span<const std::byte> bytes) {
                              return Digest::of(bytes) == manifest.catalog.digests[unchecked[i]];
                            },
                        .on_damage = [&](std::size_t i, const std::string& cause) { causes[i] = cause; },
                        .on_piece = [&](const Piece& piece) { pieces_read_.insert(piece.place()); }});
    for (std::size_t i = 0; i < unchecked.size(); ++i) {
      verdicts_[name_of(unchecked[i])] = causes[i];
      report_.checked_bytes += manifest.lengths[unchecked[i]];
    }

    const Description& description = manifest.catalog.description;
    std::map<std::uint32_t, std::string> damaged;
    for (std::uint32_t storage = 0, number = 0; storage < description.storages.size(); ++storage) {
      for (std::uint64_t left = chunk_count(description.storages[storage].size()); left > 0;
           --left, ++number) {
        if (!manifest.is_zero(number) && !verdicts_.at(name_of(number)).empty())
          damaged[storage] = verdicts_.at(name_of(number));
      }
    }
    for (const Damage& damage : description.name_damage(damaged))
      note({damage.tensor, subject.refs, damage.cause});

    for (const Pack& pack : manifest.pieces.packs()) packs_[pack.key] = pack;
    for (std::size_t i = 0; damaged.empty() && i < manifest.pieces.size(); ++i) {
      const Piece piece = manifest.pieces.at(i);
      if (!pieces_read_.contains(piece.place())) unread_[piece.place()] = piece;
    }
  }

  /// The deltas that only a host with their base would take.
  void check_other_pieces() {
    PieceReader reader;
    for (const auto& [place, piece] : unread_) {
      if (pieces_read_.contains(place)) continue;
      reader.add(piece);
      call_.expect(piece.length);
    }
    reader.read(
        call_, backend_, [](std::size_t, PieceReader::Bytes) {},
        [&](std::size_t i, PieceReader::Fault fault) {
          note({"", {}, describe_fault(backend_, reader.pieces[i], fault)});
        });
  }

  void check_tables() {
    std::vector<Pack> packs;
    for (const auto& pack : packs_) packs.push_back(pack.second);
    call_.together(packs.size(), net::connection_count(verify_connections),
                   [&](const Call& branch, std::size_t i) {
                     guarded({}, [&] { PieceTable::fetch(branch, backend_, packs[i]); });
                   });
  }

  void check_index(const Reference& index) {
    try {
      PieceTable::of_index(Object::fetch(call_, backend_, Kind::index, index));
    } catch (const CorruptError&) {
      note({"",
            {},
            cat("the index ", quote(index.key.name()), " of ", quote(client_.location()),
                " is missing or damaged; no version is harmed, and gc writes a new one")});
    }
  }

  const Call& call_;
  Client& client_;
  Backend& backend_;
  std::vector<Subject> subjects_;
  std::unordered_map<Key, std::size_t> positions_;
  /// For each chunk, why it could not be had; empty if it could.
  std::map<std::tuple<Sha256, Digest, Piece::Place>, std::string> verdicts_;
  std::set<Piece::Place> pieces_read_;
  std::map<Piece::Place, Piece> unread_;
  std::map<Key, Pack> packs_;

  /// Guards the findings.
  std::mutex mutex_;
  std::map<std::pair<std::string, std::string>, std::size_t> findings_;
  VerifyReport report_;
};

}  // namespace

VerifyReport verify(const Call& call, Client& client, const std::optional<std::string>& ref) {
  const std::optional<ParsedRef> parsed = ref ? std::optional(parse_ref(*ref)) : std::nullopt;
  try {
    // What a gc has deleted meanwhile is no damage.
    for (RootPtr root = client.require_root(call);;) {
      VerifyReport report = RemoteVerifier(call, client).run(*root, parsed);
      if (report.ok() || !client.move_on(call, root)) return report;
    }
  } catch (const CorruptError& error) {
    return {{{"", {}, error.what()}}};
  }
}

}  // namespace mstore::remote
