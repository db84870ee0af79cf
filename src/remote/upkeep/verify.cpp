#include <algorithm>
#include <array>
#include <mutex>
#include <set>

#include "base/text.hpp"
#include "remote/commit.hpp"
#include "remote/remote_model.hpp"
#include "remote/upkeep/upkeep.hpp"

namespace mstore::remote {
namespace {

constexpr unsigned verify_connections = 16;
/// Versions are checked together, a slab of chunks at a time, so that a chain of deltas is fetched once.
constexpr std::uint64_t slab_bytes = 96 << 20;
constexpr std::uint64_t batch_manifest_bytes = 64 << 20;

/// Versions that have one manifest.
struct Subject {
  Located located;
  std::vector<std::string> refs;
};

/// Chunks that have just been checked, for the next version's deltas to start from.
class RecentChunks final : public LocalChunks {
 public:
  std::vector<bool> holds(std::span<const Digest> digests) override {
    std::vector<bool> found;
    for (const Digest& digest : digests) found.push_back(by_digest_.contains(digest));
    return found;
  }
  bool read(const Digest& digest, std::span<std::byte> out) override {
    const std::vector<std::byte>& bytes = *by_digest_.at(digest);
    if (bytes.size() == out.size()) std::ranges::copy(bytes, out.begin());
    return bytes.size() == out.size();
  }

  /// Each takes the place of the chunk that had its number.
  void replace(std::size_t number, const Digest& digest, std::vector<std::byte> bytes) {
    auto& slot = by_number_[number];
    by_digest_.erase(slot.first);
    slot = {digest, std::move(bytes)};
    by_digest_[digest] = &slot.second;
  }

 private:
  std::map<std::size_t, std::pair<Digest, std::vector<std::byte>>> by_number_;
  std::unordered_map<Digest, const std::vector<std::byte>*> by_digest_;
};

/// Reads all that one root leads to. A chunk that many versions share is decoded once.
class RemoteVerifier {
 public:
  RemoteVerifier(const Call& call, Client& client)
      : call_(call), client_(client), backend_(client.backend()) {}

  VerifyReport run(const Root& root, const std::optional<ParsedRef>& ref) {
    call_.begin("verifying");
    std::vector<std::string> names;
    for (const auto& entry : root.names) names.push_back(entry.first);
    std::vector<std::optional<RemoteHistory>> histories(ref ? 0 : names.size());
    call_.together(histories.size(), net::connection_count(verify_connections),
                   [&](const Call& branch, std::size_t i) {
                     guarded({}, [&] { histories[i] = client_.history(branch, root, names[i]); });
                   });
    for (std::optional<RemoteHistory>& history : histories) {
      if (history) add_versions(std::move(*history));
    }
    if (ref) guarded({}, [&] { add(client_.locate(call_, root, *ref)); });

    for (std::span<const Subject> left = subjects_; !left.empty();) {
      std::size_t count = 0;
      for (std::uint64_t bytes = 0;
           count < std::min(left.size(), deepest_route) && bytes < batch_manifest_bytes;)
        bytes += left[count++].located.record.manifest.size;
      check_batch(left.first(count));
      left = left.subspan(count);
    }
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
    for (std::size_t first = 0, end = 0; (end = end_of_slab(models, first)) > first; first = end) {
      RecentChunks recent;
      for (std::size_t i = 0; i < batch.size(); ++i) {
        // It stays empty if the version has gone.
        std::unique_ptr<RemoteModel> model = std::move(models[i]);
        if (!model) continue;
        guarded(batch[i].refs, [&] {
          check_chunks(*model, first, end, recent);
          models[i] = std::move(model);
        });
      }
    }
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if (models[i]) name_damage(models[i]->manifest(), batch[i]);
    }
  }

  static std::size_t end_of_slab(std::span<const std::unique_ptr<RemoteModel>> models, std::size_t end) {
    for (std::uint64_t bytes = 0; bytes < slab_bytes; ++end) {
      std::uint32_t longest = 0;
      for (const std::unique_ptr<RemoteModel>& model : models) {
        if (model && end < model->manifest().lengths.size())
          longest = std::max(longest, model->manifest().lengths[end]);
      }
      if (longest == 0) break;
      bytes += longest;
    }
    return end;
  }

  static std::vector<Piece> pieces_of(const RemoteManifest& manifest, std::size_t number) {
    std::vector<Piece> pieces;
    manifest.pieces.find(manifest.hashes[number], pieces);
    return pieces;
  }

  /// Racing pushers may have left two copies of a chunk.
  using CopyName = std::tuple<Sha256, Digest, Piece::Place>;
  static CopyName name_of(const RemoteManifest& manifest, std::size_t number) {
    return {manifest.hashes[number], manifest.catalog.digests[number],
            pieces_of(manifest, number).at(0).place()};
  }

  void check_chunks(const RemoteModel& model, std::size_t first, std::size_t end, RecentChunks& recent) {
    const RemoteManifest& manifest = model.manifest();
    // One that has a piece with no base is made from that, as it would be for a new host.
    std::array<std::vector<std::size_t>, 2> unchecked;
    std::set<Sha256> listed;
    for (std::size_t number = first; number < std::min(end, manifest.hashes.size()); ++number) {
      if (!manifest.is_zero(number) && !verdicts_.contains(name_of(manifest, number)) &&
          listed.insert(manifest.hashes[number]).second)
        unchecked[std::ranges::all_of(pieces_of(manifest, number), &Piece::is_delta) ? 0 : 1].push_back(
            number);
    }
    for (const std::vector<std::size_t>& numbers : unchecked) {
      std::vector<std::string> causes(numbers.size());
      std::vector<std::vector<std::byte>> chunks(numbers.size());
      const auto take = [&](std::size_t i, std::span<const std::byte> bytes) {
        if (Digest::of(bytes) != manifest.catalog.digests[numbers[i]]) return false;
        if (subjects_.size() > 1) chunks[i].assign(bytes.begin(), bytes.end());
        return true;
      };
      model.fetch(call_, {.chunks = numbers,
                          .take = take,
                          .local = &numbers == unchecked.data() ? &recent : nullptr,
                          .on_damage = [&](std::size_t i, const std::string& cause) { causes[i] = cause; },
                          .on_piece = [&](const Piece& piece) { pieces_read_.insert(piece.place()); }});
      for (std::size_t i = 0; i < numbers.size(); ++i) {
        verdicts_[name_of(manifest, numbers[i])] = causes[i];
        report_.checked_bytes += manifest.lengths[numbers[i]];
        if (!chunks[i].empty())
          recent.replace(numbers[i], manifest.catalog.digests[numbers[i]], std::move(chunks[i]));
      }
    }
  }

  void name_damage(const RemoteManifest& manifest, const Subject& subject) {
    const Description& description = manifest.catalog.description;
    std::map<std::uint32_t, std::string> damaged;
    for (std::uint32_t storage = 0, number = 0; storage < description.storages.size(); ++storage) {
      for (std::uint64_t left = chunk_count(description.storages[storage].size()); left > 0;
           --left, ++number) {
        if (!manifest.is_zero(number) && !verdicts_.at(name_of(manifest, number)).empty())
          damaged[storage] = verdicts_.at(name_of(manifest, number));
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
  std::map<CopyName, std::string> verdicts_;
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
    for (RootPtr root = require_root_for_upkeep(call, client);;) {
      VerifyReport report = RemoteVerifier(call, client).run(*root, parsed);
      if (report.ok() || !client.move_on(call, root)) return report;
    }
  } catch (const CorruptError& error) {
    return {{{"", {}, error.what()}}};
  }
}

}  // namespace mstore::remote
