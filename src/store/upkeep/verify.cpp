#include "store/upkeep/verify.hpp"

#include <algorithm>
#include <numeric>

#include "store/snapshot.hpp"

namespace mstore {
namespace {

struct VersionName {
  std::string name;
  std::uint64_t number;
};

bool is_unchanged(const os::Status& before, const os::Status& now) {
  return before.same_file(now) && before.modified == now.modified && before.size == now.size;
}

class Verifier {
 public:
  explicit Verifier(const StoreDirectory& store) : store_(store) {}

  void add(const std::string& name, const Commit& commit) {
    versions_[commit.id].push_back({name, commit.number});
  }

  /// Turns damage to the store's own records into a finding.
  template <typename Work>
  void guarded(const Work& work, const std::vector<VersionName>& touched = {}) {
    try {
      work();
    } catch (const CorruptError& error) {
      note({{"", {}, error.what()}}, touched);
    }
  }

  VerifyReport finish() {
    for (const auto& model : versions_)
      guarded([&] { note(check(model.first), model.second); }, model.second);
    for (Damage& damage : report_.damaged) {
      // Shorter first, so that v9 comes before v10.
      std::ranges::sort(damage.versions, {}, [](const std::string& ref) {
        return std::pair<std::size_t, std::string_view>(ref.size(), ref);
      });
    }
    return std::move(report_);
  }

 private:
  std::vector<Damage> check(const Digest& id) {
    const std::shared_ptr<const StoredModel> model = open_by_id(store_, id, true);
    if (!model) throw_missing_manifest(store_, id);
    const Description& description = model->description();
    model->manifest().catalog().check_id();
    std::vector<std::uint32_t> storages(description.storages.size());
    std::iota(storages.begin(), storages.end(), 0);
    const Source::Check result = model->check(storages, true, versions_.size() > 1 ? &verdicts_ : nullptr);
    report_.checked_bytes += result.bytes;
    return description.name_damage(result.damaged);
  }

  /// A history is read again only once it has been replaced.
  bool still_exists(const VersionName& version) {
    const std::optional<os::Status> now = os::status(store_.history(StoreDirectory::hash_of(version.name)));
    if (!now) return false;
    auto known = histories_.find(version.name);
    if (known == histories_.end() || !is_unchanged(known->second.first, *now)) {
      known = histories_.insert_or_assign(version.name, std::pair(*now, History::read(store_, version.name)))
                  .first;
      known->second.second.commits();
    }
    return known->second.second.numbered(version.number).has_value();
  }

  void note(const std::vector<Damage>& findings, const std::vector<VersionName>& touched) {
    if (findings.empty()) return;
    std::vector<std::string> refs;
    for (const VersionName& version : touched) {
      if (still_exists(version)) refs.push_back(version.name + ":v" + std::to_string(version.number));
    }
    if (refs.empty() && !touched.empty()) return;
    for (const Damage& finding : findings) {
      const auto [known, fresh] =
          positions_.try_emplace({finding.tensor, finding.cause}, report_.damaged.size());
      if (fresh) report_.damaged.push_back(finding);
      std::vector<std::string>& versions = report_.damaged[known->second].versions;
      versions.insert(versions.end(), refs.begin(), refs.end());
    }
  }

  const StoreDirectory& store_;
  std::map<Digest, std::vector<VersionName>> versions_;
  std::map<std::pair<std::string, std::string>, std::size_t> positions_;
  std::map<std::string, std::pair<os::Status, History>> histories_;
  Verdicts verdicts_;
  VerifyReport report_;
};

}  // namespace

VerifyReport verify_store(const StoreDirectory& store, const std::optional<std::string>& ref) {
  Verifier verifier(store);
  verifier.guarded([&] { store.require(); });
  if (ref) {
    const ParsedRef parsed = parse_ref(*ref);
    verifier.guarded([&] { verifier.add(parsed.name, History::read(store, parsed.name).find(parsed)); });
    return verifier.finish();
  }
  for (const Digest& hash : store.name_hashes()) {
    verifier.guarded([&] {
      History history = History::read(store, hash);
      for (const Commit& commit : history.commits()) verifier.add(history.name(), commit);
    });
  }
  for (const Digest& id : store.segment_ids()) {
    // One that cannot be opened is reported with the tensors that it held, if it held any.
    const Segment segment = Segment::try_open(store.segment(id), id);
    if (segment.problem().empty()) verifier.guarded([&] { segment.read_table(); });
  }
  return verifier.finish();
}

}  // namespace mstore
