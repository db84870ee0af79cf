// Fails every call of every change in turn, and cuts the power after each.

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <set>
#include <thread>

#include "os/mapping.hpp"
#include "support/simulated_disk.hpp"

namespace mstore::test {
namespace {

using Plan = std::function<int(const Call&)>;
using Action = std::function<void(const Store&)>;

/// This tensor is damaged on purpose, so that gc has something to heal.
constexpr std::uint64_t rotten = 666;
constexpr const char* store_path = "models/store";

/// Each name's versions, ids and tags, as text.
using State = std::map<std::string, std::string>;

State state_of(const Store& store) {
  State state;
  for (const std::string& name : store.names()) {
    for (const Version& version : store.log(name))
      state[name] += cat(version.ref(), "=", version.id, "[", join(version.tags, ","), "] ");
  }
  return state;
}

void require_every_version_whole(const Store& store) {
  for (const std::string& name : store.names()) {
    for (const Version& version : store.log(name)) {
      Value tree = store.load(version);
      std::erase_if(tree.as<Dict>().members,
                    [](const Member& member) { return member.key == Key(std::to_string(rotten)); });
      require_intact(tree);
    }
  }
}

/// The store holds one of the states that each name may have, and goes on working.
void require_recovery(const Store& store, const std::map<std::string, std::set<std::string>>& allowed) {
  State found = state_of(store);
  for (const auto& name : found) require(allowed.contains(name.first), name.first + " came from nowhere");
  for (const auto& [name, states] : allowed) {
    const std::string versions = found.contains(name) ? found[name] : "";
    require(states.contains(versions), cat(name, " has the wrong versions: ", versions));
  }
  require_every_version_whole(store);

  // It shares chunks with what was interrupted, and heals the rest.
  found["next"] = cat("next:v1=", store.save("next", model_of({1, 50, rotten, 99})).id, "[] ");
  store.gc();
  require(state_of(store) == found, "the next save and gc changed other versions");
  require(store.verify().ok(), "the next save and gc left damage");
  require(litter_in(store).empty(), "the next gc left litter");
}

/// A killed process makes no further call, not even to clean up.
Plan killed_at(const std::function<bool(const Call&)>& moment) {
  return [moment, dead = false](const Call& call) mutable { return (dead = dead || moment(call)) ? EIO : 0; };
}

Plan killed_before_syncing(const std::string& folder, int occasion = 1) {
  return killed_at(
      [folder, occasion](const Call& call) mutable { return call.syncs(folder) && --occasion == 0; });
}

struct Step {
  Action action;
  /// The name whose state is durable once it returns. Empty for gc, after which no litter may return.
  std::string name;
  Plan plan;
};

/// Runs steps on a simulated disk, and keeps whatever a power cut at any moment could leave.
class Trial {
 public:
  Trial(const fs::path& directory, const Image& start)
      : directory_(directory), store_(directory / "disk" / store_path) {
    write_image(start, directory / "disk");
    disk_.emplace(directory / "disk");
    observe();
  }

  const Store& store() const { return store_; }

  /// False if it failed, which it may do only with the error that it was dealt.
  bool run(const Step& step, bool cutting_power) {
    std::set<int> dealt;
    disk_->decide = [&dealt, plan = step.plan](const Call& call) {
      const int outcome = plan ? plan(call) : proceeds;
      dealt.insert(outcome);
      return outcome;
    };
    disk_->on_change = [&] {
      if (cutting_power) cut_power(false);
    };
    try {
      step.action(store_);
    } catch (const SystemError& error) {
      require(dealt.contains(error.code()), error.what());
      observe();
      return false;
    }
    observe();
    if (!step.name.empty()) allowed_[step.name] = {state_of(store_)[step.name]};
    seen_.clear();
    if (cutting_power) cut_power(step.name.empty());
    return true;
  }

  /// Returns how many images it checked.
  std::size_t require_every_cut_recovers() const {
    const QuickDisk plain;
    const Store survivor(directory_ / "survivor" / store_path);
    // The last ones have the most to lose.
    for (auto cut = cuts_.rbegin(); cut != cuts_.rend(); ++cut) {
      write_image(cut->image, directory_ / "survivor");
      const Names litter = cut->tidy ? litter_in(survivor) : Names();
      require(litter.empty(), "litter came back after gc: " + join(litter, ", "));
      require_recovery(survivor, cut->allowed);
    }
    return cuts_.size();
  }

 private:
  struct Cut {
    Image image;
    std::map<std::string, std::set<std::string>> allowed;
    bool tidy;
  };

  void observe() {
    State state = state_of(store_);
    for (const auto& name : state) {
      if (observed_) allowed_.try_emplace(name.first, std::set<std::string>{""});
      allowed_[name.first];
    }
    for (auto& [name, states] : allowed_) states.insert(state[name]);
    observed_ = true;
  }

  void cut_power(bool tidy) {
    observe();
    for (Image& image : disk_->after_power_cut()) {
      Image essence = image;
      std::erase_if(essence, [](const auto& file) { return file.first.find("/tmp/") != std::string::npos; });
      if (seen_.insert(std::move(essence)).second) cuts_.push_back({std::move(image), allowed_, tidy});
    }
  }

  const fs::path directory_;
  const Store store_;
  std::optional<SimulatedDisk> disk_;
  std::map<std::string, std::set<std::string>> allowed_;
  bool observed_ = false;
  std::set<Image> seen_;
  std::vector<Cut> cuts_;
};

void two_versions(const Store& store) {
  store.save("m", model_of({1, 2}), {}, {{"best"}});
  store.save("m", model_of({1, 3}));
}

/// Pruning any of "m", "b" and "c" leaves its last version alone in a segment that is mostly dead.
void prunable_names(const Store& store) {
  for (const auto& [name, seed] : {std::pair<std::string, std::uint64_t>{"m", 10}, {"b", 20}, {"c", 30}}) {
    store.save(name, model_of({seed, seed + 1, seed + 2}));
    store.save(name, model_of({seed}));
  }
}

void garbage(const Store& store) {
  prunable_names(store);
  store.prune("c", 1);
  write_file(store.path() / "tmp" / "left-behind", "litter");
}

void garbage_and_damage(const Store& store) {
  garbage(store);
  store.save("old", model_of({rotten}));
  rot(store, "old", std::to_string(rotten));
}

void without_empty_directories(const Store& store) {
  store.save("m", Dict());
  fs::remove(store.path() / "arena");
  fs::remove(store.path() / "tmp");
}

Step saving(Plan plan = nullptr) {
  return {[](const Store& store) { store.save("m", model_of({1, 50}), {}, {{"best"}}); }, "m",
          std::move(plan)};
}

TensorView on_pages(const TensorView& tensor) {
  const std::shared_ptr<os::Mapping> pages = os::Mapping::anonymous(tensor.nbytes(), false);
  tensor.read(0, {pages->data(), tensor.nbytes()});
  return TensorView::borrow(pages->data(), tensor.dtype(), tensor.shape(), tensor.strides(), pages);
}

/// One block and a part of another, of which some is lent from whole pages and some is copied.
Step saving_directly(Plan plan = nullptr) {
  const Action save = [](const Store& store) {
    Dict tree = model_of({1, 51});
    tree.set("50", on_pages(noise(50, chunk + 100'000)));
    store.save("m", tree, {}, {.direct = true});
  };
  return {save, "m", std::move(plan)};
}

int refusing_direct(const Call& call) {
  return call.kind == "open_direct" ? does_nothing : proceeds;
}

Step saving_a_good_copy(Plan plan) {
  return {[](const Store& store) { store.save("good", model_of({rotten})); }, "good", std::move(plan)};
}

Action checkpointing(std::optional<std::size_t> keep) {
  return [keep](const Store& store) {
    Checkpointer saver(store, "m", {.keep = keep});
    saver.save(model_of({50}), {}, {"best"});
    saver.close();
  };
}

Step pruning(const std::string& name, Plan plan = nullptr) {
  return {[name](const Store& store) { store.prune(name, 1); }, name, std::move(plan)};
}

Step collecting(Plan plan = nullptr) {
  return {[](const Store& store) { store.gc(); }, "", std::move(plan)};
}

Plan full_from_create(int number) {
  return [number](const Call& call) mutable { return call.kind == "create" && --number <= 0 ? ENOSPC : 0; };
}

Store copy_source(const Store& store) {
  return Store(store.path().parent_path().parent_path().parent_path() / "source");
}

void copy_two_versions(const Store& store) {
  copy_source(store).copy({"m:v1", "m:v2"}, store);
}

struct Scenario {
  std::string title;
  Action prepare;
  /// Killed, so that the last step meets changes that can be seen and are not durable.
  std::vector<Step> killed;
  Step last;
  /// A copy commits each version by itself, so the second one's last sync also covers the first.
  int repeated_syncs = 0;
  std::uint64_t segment_size = Environment().segment_size;
};

void PrintTo(const Scenario& scenario, std::ostream* out) {
  *out << scenario.title;
}

/// Between them they reach every sync of the store, and in each of them every sync is needed.
std::vector<Scenario> scenarios() {
  const Action nothing = [](const Store&) {};
  const Action derive = [](const Store& store) { store.derive("m", {}, {model_of({50}), {"3"}}); };
  const Action tag = [](const Store& store) { store.tag("m:v2", "best"); };
  const Action save_blocks = [](const Store& store) { store.save("m", model_of({50}, chunk + 100'000)); };
  const Action save_three = [](const Store& store) { store.save("m", model_of({1, 50, 51, 52})); };
  const Action save_three_directly = [](const Store& store) {
    store.save("m", model_of({1, 50, 51, 52}), {}, {.direct = true});
  };
  const Action copy_three = [](const Store& store) { copy_source(store).copy({"three"}, store); };
  const Action one_of_three = [](const Store& store) { store.save("three", model_of({1})); };
  const Action copy_older = [](const Store& store) { copy_source(store).copy({"m:v1"}, store); };
  const Action copy_newest = [](const Store& store) { copy_source(store).copy({"m:v2"}, store); };
  const Step killed_copy = {copy_older, "m", killed_before_syncing("manifests")};
  const Step killed_repack = collecting(killed_before_syncing("manifests", 2));
  const std::vector<Step> killed_upkeep = {killed_repack, pruning("m", killed_before_syncing("refs")),
                                           pruning("b", killed_before_syncing("refs"))};
  return {
      {"FirstSave", nothing, {}, saving()},
      {"Save", two_versions, {}, saving()},
      {"SaveOnTwoThreads", two_versions, {}, {save_blocks, "m"}},
      {"DirectSave", two_versions, {}, saving_directly()},
      {"DirectSaveRefused", two_versions, {}, saving_directly(refusing_direct)},
      {"DirectSaveAcrossSegments", two_versions, {}, {save_three_directly, "m"}, 0, 1000},
      {"Derive", two_versions, {}, {derive, "m"}},
      {"Tag", two_versions, {}, {tag, "m"}},
      {"Prune", prunable_names, {}, pruning("m")},
      {"Copy", [](const Store& store) { store.save("m", model_of({1})); }, {}, {copy_two_versions, "m"}, 1},
      {"Checkpoint", two_versions, {}, {checkpointing({}), "m"}},
      // The commit, the prune and the gc each sync the history, and any one of them will do.
      {"CheckpointPruneAndGc", two_versions, {}, {checkpointing(1), ""}, 3},
      {"SaveAcrossSegments", two_versions, {}, {save_three, "m"}, 0, 1000},
      {"CopyAcrossSegments", one_of_three, {}, {copy_three, "three"}, 0, 1000},
      {"RepackAcrossSegments", garbage, killed_upkeep, collecting(), 0, 2500},
      {"CopyUnderTheNewestAfterAKill", copy_newest, {killed_copy}, {copy_older, "m"}},
      {"SaveAfterKilledMkdir", nothing, {saving(killed_before_syncing("models"))}, saving()},
      {"SaveAfterKilledFirstSave", nothing, {saving(killed_before_syncing("store"))}, saving()},
      {"SaveOnKilledWritersSegment", two_versions, {saving(killed_before_syncing("arena"))}, saving()},
      {"SaveIntoSparseCopy", without_empty_directories, {saving(killed_before_syncing("store"))}, saving()},
      {"GcAfterKills",
       garbage_and_damage,
       {killed_repack, pruning("m", killed_before_syncing("refs")),
        saving_a_good_copy(killed_before_syncing("arena"))},
       collecting()},
      {"GcOnFullDisk", garbage, killed_upkeep, collecting(full_from_create(3))},
  };
}

class FaultFixture : public Scratch {
 protected:
  FaultFixture() {
    const Store source(directory / "source");
    two_versions(source);
    source.save("three", model_of({1, 50, 51, 52}));
  }

  Image image_after(const Action& prepare) {
    write_image({}, directory / "disk");
    prepare(Store(directory / "disk" / store_path));
    Image image = SimulatedDisk(directory / "disk").after_power_cut().at(0);
    // These bypass the interface, and a power cut may well lose them.
    std::erase_if(image, [](const auto& file) {
      return file.first.ends_with("index.db") || file.first.find("/locks/") != std::string::npos;
    });
    return image;
  }
};

class Faults : public FaultFixture, public testing::WithParamInterface<Scenario> {
 protected:
  /// Runs the scenario, with `meddle` given the first say on the last step's calls.
  bool play(Trial& trial, bool cutting_power, const Plan& meddle) {
    for (const Step& step : GetParam().killed) require(!trial.run(step, false), "a step escaped its kill");
    Step last = GetParam().last;
    last.plan = [&meddle, planned = last.plan](const Call& call) {
      const int outcome = meddle(call);
      return outcome != proceeds || !planned ? outcome : planned(call);
    };
    return trial.run(last, cutting_power);
  }

  std::vector<Call> calls_made() {
    std::vector<Call> calls;
    Trial trial(directory, start);
    EXPECT_TRUE(play(trial, false, [&](const Call& call) { return calls.push_back(call), proceeds; }));
    return calls;
  }

  const QuickDisk sized{GetParam().segment_size};
  const Image start = image_after(GetParam().prepare);
};

TEST_P(Faults, AnyCallMayFail) {
  std::size_t old_litter = 0;
  State after;
  std::map<std::string, std::set<std::string>> allowed;
  {
    // The states that a name passes through when nothing fails; a copy has one for each version.
    Trial trial(directory, start);
    std::vector<State> states;
    play(trial, false, [&](const Call& call) {
      if (states.empty()) old_litter = files_in(trial.store().path() / "tmp").size();
      if (call.kind == "rename" || states.empty()) states.push_back(state_of(trial.store()));
      return proceeds;
    });
    after = states.emplace_back(state_of(trial.store()));
    for (State& state : states) {
      for (const auto& name : after) allowed[name.first].insert(state[name.first]);
    }
  }

  const std::vector<Call> calls = calls_made();
  // A save after a kill makes the calls of the plain saves, which are all failed, so a sample will do.
  const std::size_t stride = !GetParam().killed.empty() && !GetParam().last.name.empty() ? effort(4, 1) : 1;
  for (std::size_t victim = 0; victim < calls.size(); victim += stride) {
    struct Fault {
      int first;
      int afterwards;
    };
    for (const Fault fault :
         {Fault{EIO, proceeds}, {ENOSPC, proceeds}, {writes_half, proceeds}, {writes_half, ENOSPC}}) {
      if (fault.first == writes_half && calls[victim].kind != "write") continue;
      SCOPED_TRACE(
          cat(calls[victim].kind, " ", calls[victim].path, ": ", fault.first, ", ", fault.afterwards));
      Trial trial(directory, start);
      std::size_t count = 0;
      const bool acknowledged = play(trial, false, [&](const Call& call) -> int {
        if (count++ == victim) return fault.first;
        return count > victim && call.kind == "write" ? fault.afterwards : proceeds;
      });
      const QuickDisk plain;
      if (fault.first == writes_half && fault.afterwards == proceeds) {
        EXPECT_TRUE(acknowledged);
      }
      if (acknowledged) {
        EXPECT_EQ(state_of(trial.store()), after);
        // Only gc may carry on after a failure: it stops repacking on a full disk, and the index is a cache.
        EXPECT_TRUE(GetParam().last.name.empty() ||
                    (fault.first == writes_half && fault.afterwards == proceeds));
      } else {
        EXPECT_LE(files_in(trial.store().path() / "tmp").size(), old_litter);
      }
      ASSERT_NO_THROW(require_recovery(trial.store(), allowed));
    }
  }
  RecordProperty("calls", static_cast<int>(calls.size()));
}

TEST_P(Faults, PowerMayFailAtAnyMomentAndEverySyncIsNeeded) {
  const auto check_without_call = [&](std::size_t victim) {
    Trial trial(directory, start);
    std::size_t count = 0;
    EXPECT_TRUE(play(trial, true, [&](const Call&) { return count++ == victim ? does_nothing : proceeds; }));
    return trial.require_every_cut_recovers();
  };
  const std::vector<Call> calls = calls_made();
  RecordProperty("images", static_cast<int>(check_without_call(calls.size())));

  int syncs = 0;
  Names unmissed;
  for (std::size_t victim = 0; victim < calls.size(); ++victim) {
    if (!calls[victim].is_sync()) continue;
    try {
      check_without_call(victim);
      unmissed.push_back(cat("call ", victim, ", ", calls[victim].kind, " ", calls[victim].path));
    } catch (const std::exception&) {
      ++syncs;
    }
  }
  EXPECT_EQ(std::ssize(unmissed), GetParam().repeated_syncs) << join(unmissed, "; ");
  EXPECT_GE(syncs, 2);
  RecordProperty("syncs", syncs);
}

INSTANTIATE_TEST_SUITE_P(Store, Faults, testing::ValuesIn(scenarios()), testing::PrintToStringParamName());

using KillThenPowerCut = FaultFixture;

TEST_F(KillThenPowerCut, TheNextChangeIsDurableWhereverTheLastOneDied) {
  const bool at_every_call = effort(0, 1) == 1;
  const Action save_directly = [](const Store& target) {
    target.save("m", model_of({1, 50}), {}, {.direct = true});
  };
  const std::vector<std::pair<Action, Step>> victims = {{two_versions, saving()},
                                                        {two_versions, {save_directly, "m"}},
                                                        {prunable_names, pruning("m")},
                                                        {garbage, collecting()}};
  std::size_t images = 0;
  for (auto [prepare, victim] : victims) {
    const Image start = image_after(prepare);
    for (const Step& next : {saving(), collecting()}) {
      for (int moment = 0;; ++moment) {
        SCOPED_TRACE(cat("killed at ", moment, " on '", victim.name, "', then '", next.name, "'"));
        Trial trial(directory, start);
        victim.plan = killed_at([=, count = 0](const Call& call) mutable {
          return (at_every_call || call.kind == "sync_directory") && count++ == moment;
        });
        if (trial.run(victim, false)) break;
        ASSERT_TRUE(trial.run(next, true));
        ASSERT_NO_THROW(images += trial.require_every_cut_recovers());
      }
    }
  }
  EXPECT_GT(images, 100);
  RecordProperty("images", static_cast<int>(images));
}

TEST_F(KillThenPowerCut, ACopyThatFindsItsWorkDoneMakesItDurable) {
  Trial trial(directory,
              image_after([](const Store& mirror) { copy_source(mirror).copy({"m:v1"}, mirror); }));
  ASSERT_FALSE(trial.run({copy_two_versions, "m", killed_before_syncing("refs", 2)}, false));
  ASSERT_EQ(trial.store().log("m").size(), 2);
  ASSERT_TRUE(trial.run({copy_two_versions, "m"}, true));
  EXPECT_NO_THROW(trial.require_every_cut_recovers());
}

class FileFaults : public Scratch {
 protected:
  /// Whether every power cut during a second save leaves the old file or the new, and the new once it is
  /// done.
  bool survives_power_cuts(const Plan& plan) {
    save_file(model_of({1}), path);
    const std::string old = read_file(path);
    SimulatedDisk disk(directory);
    std::set<std::string> during;
    const auto cut = [&](std::set<std::string>& found) {
      for (Image& image : disk.after_power_cut()) found.insert(*image.at(path.filename()));
    };
    disk.decide = plan;
    disk.on_change = [&] { cut(during); };
    save_file(model_of({2}), path);
    std::set<std::string> afterwards;
    cut(afterwards);
    return during == std::set{old, read_file(path)} && afterwards == std::set{read_file(path)};
  }

  const fs::path path = directory / "model.mstore";
};

TEST_F(FileFaults, PowerMayFailAndBothSyncsAreNeeded) {
  EXPECT_TRUE(survives_power_cuts(nullptr));
  for (const char* kind : {"sync", "sync_directory"})
    EXPECT_FALSE(
        survives_power_cuts([&](const Call& call) { return call.kind == kind ? does_nothing : proceeds; }));
}

TEST_F(FileFaults, AKilledSaveLeavesTheOldFileAndTheNextClearsUp) {
  const Value old = model_of({1});
  const Value large = model_of({2}, 2 * chunk + 5);
  for (int moment = 0;; ++moment) {
    save_file(old, path);
    ASSERT_EQ(files_in(directory), std::vector{path});
    SimulatedDisk disk(directory);
    disk.decide = killed_at([=, count = 0](const Call&) mutable { return count++ == moment; });
    try {
      save_file(large, path);
      EXPECT_GT(moment, 6);
      break;
    } catch (const SystemError&) {
      const Value found = load_file(path, {.verify = true});
      EXPECT_TRUE(same(found, old) || same(found, large));
    }
  }
}

}  // namespace
}  // namespace mstore::test
