// Fails every call of a checkout and of its removal in turn, kills it there, and cuts the power.

#include <cerrno>

#include "os/folder_tree.hpp"
#include "support/simulated_disk.hpp"

namespace mstore::test {
namespace {

class CheckoutFaults : public Scratch {
 protected:
  using Contents = std::map<std::string, std::string>;

  static Contents contents_under(const fs::path& folder) {
    Contents found;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
      if (!entry.is_directory()) found[entry.path().lexically_relative(folder)] = read_file(entry);
    }
    return found;
  }

  void save() const {
    const Bytes text(std::string("text"));
    store.save("m", model_of({1, 2}), {.files = {{"config.json", text}, {"sub/notes.txt", text}}});
  }

  fs::path first_checkout() const {
    save();
    return store.checkout("m");
  }

  void require_that_gc_clears_all() const {
    while (!store.names().empty()) store.remove(store.resolve("m"));
    store.gc();
    require(files_in(root).empty(), "gc left a part of a checkout");
  }

  /// Runs `work` once for each of its calls, which fails alone, and then with all that follow, as in a kill.
  int fail_each_call(const std::function<void()>& prepare, const std::function<void()>& work,
                     const std::function<void(bool killed)>& check) const {
    for (int victim = 0;; ++victim) {
      for (const bool killed : {false, true}) {
        SCOPED_TRACE(cat(killed ? "killed at " : "failed at ", victim));
        prepare();
        int count = 0;
        {
          SimulatedDisk disk(directory);
          disk.decide = [&](const Call& call) -> int {
            if (call.path.find("checkouts") == std::string::npos) return proceeds;
            const auto number = count++;
            return number == victim || (killed && number > victim) ? EIO : 0;
          };
          const std::string message = message_of<SystemError>(work);
          EXPECT_EQ(message == "nothing was thrown", count <= victim) << message;
        }
        check(killed);
        require_that_gc_clears_all();
        if (count <= victim) return victim;
      }
    }
  }

  const fs::path path = first_checkout();
  const fs::path root = store.path() / "checkouts";
  const Contents whole = contents_under(path);
};

TEST_F(CheckoutFaults, ItAppearsWholeOrNotAtAll) {
  require_that_gc_clears_all();
  const auto check = [&](bool killed) {
    if (fs::exists(path)) {
      EXPECT_EQ(contents_under(path), whole);
    } else if (!killed) {
      EXPECT_TRUE(files_in(root).empty());
    }
    EXPECT_EQ(contents_under(store.checkout("m")), whole);
  };
  EXPECT_GT(fail_each_call([&] { save(); }, [&] { store.checkout("m"); }, check), 15);
}

TEST_F(CheckoutFaults, OneThatHasLostAFileIsNeverGivenAgain) {
  const auto damage = [&] {
    fs::permissions(first_checkout(), fs::perms::owner_write, fs::perm_options::add);
    fs::remove(path / "config.json");
  };
  const auto check = [&](bool) { EXPECT_EQ(contents_under(store.checkout("m")), whole); };
  EXPECT_GT(fail_each_call(damage, [&] { store.checkout("m"); }, check), 20);
}

TEST_F(CheckoutFaults, ItGoesWholeOrNotAtAll) {
  const auto orphan = [&] {
    first_checkout();
    store.remove(store.resolve("m"));
  };
  const auto check = [&](bool) {
    EXPECT_TRUE(!fs::exists(path) || contents_under(path) == whole);
    EXPECT_EQ(contents_under(first_checkout()), whole);
  };
  store.remove(store.resolve("m"));
  EXPECT_GT(fail_each_call(orphan, [&] { store.gc(); }, check), 6);
}

/// A file is told to be whole by its size, so it must have its bytes before it has its name.
TEST_F(CheckoutFaults, APowerCutLeavesNoFileWithoutItsBytes) {
  const auto torn_files = [&](Outcome sync) {
    os::remove_tree(quick_disk, root);
    SimulatedDisk disk(directory);
    disk.decide = [&](const Call& call) { return call.kind == "sync" ? sync : proceeds; };
    store.checkout("m");
    std::size_t torn = 0;
    for (const Image& image : disk.after_power_cut()) {
      for (const auto& [name, bytes] : whole) {
        const auto found = image.find((path / name).lexically_relative(directory));
        torn += found != image.end() && *found->second != bytes ? 1 : 0;
      }
    }
    return torn;
  };
  EXPECT_EQ(torn_files(proceeds), 0);
  EXPECT_GT(torn_files(does_nothing), 0);
  require_that_gc_clears_all();
}

}  // namespace
}  // namespace mstore::test
