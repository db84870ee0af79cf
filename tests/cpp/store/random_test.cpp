// Seeded random operations and trees, against plain models of what they should give.

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "support/support.hpp"

namespace mstore::test {
namespace {

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}
  /// From 0 to `count - 1`. The standard's distributions differ between libraries.
  template <typename T>
  T below(T count) {
    return static_cast<T>(engine_() % static_cast<std::uint64_t>(count));
  }
  template <typename T>
  T among(const std::vector<T>& items) {
    return items[below(items.size())];
  }

 private:
  std::mt19937_64 engine_;
};

using Seeds = std::vector<std::uint64_t>;

/// One name, as the documentation describes it.
struct PlainHistory {
  struct Entry {
    Seeds seeds;
    /// Tells a copy whether it has brought this commit here before.
    int origin;
  };
  std::uint64_t counter = 0;
  std::map<std::uint64_t, Entry> versions;
  std::map<std::string, std::uint64_t> tags;

  std::uint64_t newest() const { return versions.empty() ? 0 : versions.rbegin()->first; }
  std::uint64_t add(const Entry& entry) { return versions[++counter] = entry, counter; }
  void erase(std::uint64_t number) {
    versions.erase(number);
    std::erase_if(tags, [&](const auto& tag) { return tag.second == number; });
  }
  Names tags_of(std::uint64_t number) const {
    Names found;
    for (const auto& tag : tags) {
      if (tag.second == number) found.push_back(tag.first);
    }
    return found;
  }
};

struct Pair {
  Store store;
  std::map<std::string, PlainHistory> plain;
};

/// Does each operation to two real stores and to their plain models.
class Mirror {
 public:
  Mirror(const fs::path& directory, unsigned seed)
      : dice_(seed), pairs_{Pair{Store(directory / "a")}, Pair{Store(directory / "b")}} {}

  void step() {
    const std::size_t side = dice_.below(4) == 0 ? 1 : 0;
    Pair& pair = pairs_[side];
    const std::string name = dice_.among(names_);
    PlainHistory& history = pair.plain[name];
    const std::string tag = dice_.among(Names{"best", "last", "v"});
    std::string ref;
    std::uint64_t number = 0;
    std::tie(ref, number) = pick_ref(name, history, tag);
    // A ref that names nothing must fail, and change nothing.
    const auto on_ref = [found = number != 0](const std::function<void()>& operation) {
      if (found) return operation();
      require(message_of<NotFoundError>(operation) != "nothing was thrown", "a missing version was found");
    };
    switch (dice_.below(12)) {
      case 0:
      case 1:
      case 2: save(pair, name, tag); break;
      case 3: on_ref([&] { derive(pair, ref, history, number); }); break;
      case 4: on_ref([&] { pair.store.tag(ref, tag), history.tags[tag] = number; }); break;
      case 5: untag(pair, name, tag); break;
      case 6: on_ref([&] { remove(pair, name, ref, number); }); break;
      case 7: prune(pair, name); break;
      case 8: on_ref([&] { copy(pair, pairs_[1 - side], name, ref, number); }); break;
      case 9: collect(pair); break;
      case 10: fs::remove(pair.store.path() / "index.db"); break;
      default:
        on_ref([&] {
          const Value tree = pair.store.load(ref, {static_cast<Mode>(dice_.below(3))});
          held_.emplace_back(tree, history.versions.at(number).seeds);
        });
    }
    for (Pair& each : pairs_) compare_histories(each);
  }

  void finish() {
    for (Pair& pair : pairs_) collect(pair);
    for (const auto& [tree, seeds] : held_) require(same(tree, tree_of(seeds)), "a view changed");
  }

 private:
  static std::int64_t size_of(std::uint64_t seed) {
    return seed == 0 ? chunk + 10 : static_cast<std::int64_t>(seed * seed * 9);
  }

  Dict tree_of(const Seeds& seeds) {
    Dict tree;
    for (const std::uint64_t seed : seeds) {
      if (!tensors_.contains(seed)) tensors_.emplace(seed, noise(seed, size_of(seed)));
      tree.append(std::to_string(seed), tensors_.at(seed));
    }
    return tree;
  }

  std::uint64_t new_seed(const Seeds& seeds) {
    const auto seed = dice_.below<std::uint64_t>(40);
    return std::ranges::count(seeds, seed) == 0 ? seed : new_seed(seeds);
  }

  /// With the number of the version that it should name, or 0.
  std::pair<std::string, std::uint64_t> pick_ref(const std::string& name, const PlainHistory& history,
                                                 const std::string& tag) {
    const int kind = dice_.below(4);
    if (kind == 0) return {name, history.newest()};
    if (kind == 1) return {name + ":" + tag, history.tags.contains(tag) ? history.tags.at(tag) : 0};
    const std::uint64_t number =
        history.counter + 1 - dice_.below(std::min<std::uint64_t>(history.counter + 1, 6));
    if (!history.versions.contains(number)) return {cat(name, ":v", number), 0};
    if (kind == 2) return {cat(name, ":v", number), number};
    const Seeds& seeds = history.versions.at(number).seeds;
    std::uint64_t newest_equal = 0;
    for (const auto& [other, entry] : history.versions)
      newest_equal = entry.seeds == seeds ? other : newest_equal;
    return {cat(name, "@", ids_.at(seeds).substr(0, 10)), newest_equal};
  }

  void record(PlainHistory& history, const Seeds& seeds, const Version& version) {
    require(history.add({seeds, ++commits_}) == version.number, "a commit got the wrong number");
    require(ids_.try_emplace(seeds, version.id).first->second == version.id, "equal models got two ids");
  }

  void save(Pair& pair, const std::string& name, const std::string& tag) {
    PlainHistory& history = pair.plain[name];
    Seeds seeds;
    for (int count = dice_.below(6); count > 0; --count) seeds.push_back(new_seed(seeds));
    CommitOptions options;
    if (dice_.below(3) == 0) options.tags = {tag};
    if (dice_.below(4) == 0) options.expect.number = dice_.among(Seeds{0, history.newest(), history.counter});
    const bool should_pass = options.expect.number.value_or(history.newest()) == history.newest();
    try {
      record(history, seeds, pair.store.save(name, tree_of(seeds), {}, options));
      if (!options.tags.empty()) history.tags[tag] = history.counter;
      require(should_pass, "a false expectation passed");
    } catch (const ConflictError& error) {
      require(!should_pass, error.what());
    }
  }

  void derive(Pair& pair, const std::string& ref, const PlainHistory& base, std::uint64_t number) {
    Seeds seeds = number != 0 ? base.versions.at(number).seeds : Seeds();
    seeds.push_back(new_seed(seeds));
    Changes changes{tree_of({seeds.back()})};
    if (seeds.size() > 2) {
      changes.remove = {std::to_string(seeds[0])};
      seeds.erase(seeds.begin());
    }
    const std::string target = dice_.among(names_);
    record(pair.plain[target], seeds, pair.store.derive(ref, target, changes));
  }

  static void untag(Pair& pair, const std::string& name, const std::string& tag) {
    const bool refused =
        message_of<NotFoundError>([&] { pair.store.untag(name, tag); }) != "nothing was thrown";
    require(refused == (pair.plain[name].tags.erase(tag) == 0), "untag disagrees about the tag");
  }

  static void remove(Pair& pair, const std::string& name, const std::string& ref, std::uint64_t number) {
    PlainHistory& history = pair.plain[name];
    const std::size_t removed = pair.store.remove(ref, ref == name).size();
    require(removed == (ref == name ? history.versions.size() : 1), "remove miscounted");
    history.erase(number);
    if (ref == name) history = {history.counter};
  }

  void prune(Pair& pair, const std::string& name) {
    PlainHistory& history = pair.plain[name];
    if (history.versions.empty()) return;
    const auto keep = dice_.below<std::size_t>(4);
    Seeds doomed;
    std::size_t age = 0;
    for (auto version = history.versions.rbegin(); version != history.versions.rend(); ++version) {
      if (++age > keep && history.tags_of(version->first).empty()) doomed.push_back(version->first);
    }
    Seeds removed;
    for (const Version& version : pair.store.prune(name, keep)) removed.push_back(version.number);
    require(removed == doomed, "prune removed the wrong versions");
    for (const std::uint64_t number : doomed) history.erase(number);
  }

  static void copy(Pair& from, Pair& to, const std::string& name, const std::string& ref,
                   std::uint64_t number) {
    const Version copied = from.store.copy({ref}, to.store).at(0);
    const PlainHistory::Entry& entry = from.plain[name].versions.at(number);
    PlainHistory& history = to.plain[name];
    // Which number a copy gets has a plain model of its own, beside the other tests of copying.
    const std::uint64_t newest = history.newest();
    if (!history.versions.contains(copied.number)) {
      history.versions[copied.number] = entry;
      history.counter = std::max(history.counter, copied.number);
      if (copied.number > newest && to.store.resolve(name).number > copied.number)
        history.add(history.versions.at(newest));
    }
    require(history.versions.at(copied.number).origin == entry.origin, "a copy got another's number");
    for (const std::string& tag : from.plain[name].tags_of(number)) history.tags[tag] = copied.number;
  }

  void collect(Pair& pair) {
    const GcReport report = pair.store.gc();
    std::set<std::uint64_t> live;
    for (const auto& [name, history] : pair.plain) {
      for (const auto& [number, entry] : history.versions) {
        require(same(pair.store.load(cat(name, ":v", number)), tree_of(entry.seeds)), "gc changed a version");
        live.insert(entry.seeds.begin(), entry.seeds.end());
      }
    }
    std::uint64_t bytes = 0;
    for (const std::uint64_t seed : live) bytes += static_cast<std::uint64_t>(size_of(seed));
    const UsageReport usage = pair.store.usage();
    require(usage.stored_bytes - usage.dead_bytes == bytes,
            "the live bytes are not those of the distinct tensors");
    require(usage.dead_bytes == report.dead_bytes && report.dead_bytes <= bytes,
            "gc left too much, or miscounted");
    require(litter_in(pair.store).empty(), "gc left litter");
  }

  void compare_histories(const Pair& pair) const {
    std::string expected;
    for (const auto& [name, history] : pair.plain) {
      for (auto version = history.versions.rbegin(); version != history.versions.rend(); ++version)
        expected += cat(name, ":v", version->first, " ", ids_.at(version->second.seeds),
                        join(history.tags_of(version->first), ","), "\n");
    }
    std::string found;
    for (const std::string& name : pair.store.names()) {
      for (const Version& version : pair.store.log(name))
        found += cat(version.ref(), " ", version.id, join(version.tags, ","), "\n");
    }
    require(found == expected, cat("the store has\n", found, "and should have\n", expected));
  }

  const Names names_ = {"m", "org/model", "../é"};
  Dice dice_;
  std::array<Pair, 2> pairs_;
  std::map<std::uint64_t, TensorView> tensors_;
  std::map<Seeds, std::string> ids_;
  std::vector<std::pair<Value, Seeds>> held_;
  int commits_ = 0;
};

using Random = Scratch;

TEST_F(Random, OperationsMatchAPlainModelOfTheStore) {
  for (unsigned seed = 0; seed < effort(3, 200); ++seed) {
    Mirror mirror(directory / "run", seed);
    for (int step = 0; step < 300; ++step)
      ASSERT_NO_THROW(mirror.step()) << "seed " << seed << ", step " << step;
    ASSERT_NO_THROW(mirror.finish()) << "seed " << seed;
    fs::remove_all(directory / "run");
  }
}

/// Trees whose tensors overlap, interleave, repeat and run backwards over a few small buffers.
class Gardener {
 public:
  explicit Gardener(unsigned seed) : dice_(seed) {
    // Two of the buffers are equal, and must not come to alias.
    for (const unsigned content : {seed, seed, seed + 1})
      buffers_.push_back(noise(content, buffer_size).buffer());
  }

  Value grow(int depth) {
    const int kind = depth == 0 ? dice_.below(3) : depth < 3 ? dice_.below(12) : 3 + dice_.below(9);
    if (kind > 4) return view();
    if (kind > 2)
      return dice_.among(
          std::vector<Value>{Value(), true, -5, UINT64_MAX, -0.0, std::string("é"), Bytes("\1")});
    std::vector<Value> items;
    for (int count = dice_.below(6); count > 0; --count) items.push_back(grow(depth + 1));
    if (kind == 0) return List{items};
    if (kind == 1) return Tuple{items};
    Dict dict;
    for (std::int64_t left = std::ssize(items); const Value& item : items) {
      --left;
      dict.append(dice_.below(2) == 0 ? Key(left) : Key(cat("k", left)), item);
    }
    return dict;
  }

 private:
  static constexpr std::int64_t buffer_size = 512;

  TensorView view() {
    if (!views_.empty() && dice_.below(8) == 0) return dice_.among(views_);
    const DType dtype = dice_.among(
        std::vector{DType::uint8, DType::float16, DType::int32, DType::float64, DType::complex128});
    const std::int64_t width = info(dtype).size();
    const bool dense = dice_.below(3) == 0;
    Dims shape(dice_.below<std::size_t>(4));
    Dims strides(shape.size());
    std::int64_t low = 0;
    std::int64_t high = 0;
    for (std::size_t i = shape.size(); i-- > 0;) {
      shape[i] = dice_.below(20) == 0 ? 0 : 1 + dice_.below(4);
      strides[i] = dense ? high + 1 : dice_.below(14) - 4;
      (strides[i] < 0 ? low : high) += strides[i] * std::max<std::int64_t>(shape[i] - 1, 0);
    }
    const std::int64_t room = buffer_size / width - (high - low);
    if (room <= 0) return view();
    const std::int64_t first = dice_.below(std::min<std::int64_t>(room, 96 / width)) - low;
    return views_.emplace_back(dice_.among(buffers_), first * width, dtype, shape, strides);
  }

  Dice dice_;
  std::vector<Buffer> buffers_;
  std::vector<TensorView> views_;
};

using Addresses = std::vector<const std::byte*>;

/// The address of every byte of every tensor, in the order of the tree and of C.
void list_addresses(const Value& value, std::vector<Addresses>& out) {
  if (const auto* tensor = value.get_if<TensorView>()) {
    const std::int64_t width = info(tensor->dtype()).size();
    Addresses& addresses = out.emplace_back();
    for (std::int64_t element = 0; element < static_cast<std::int64_t>(tensor->size()); ++element) {
      std::int64_t position = 0;
      std::int64_t rest = element;
      for (std::size_t i = tensor->rank(); i-- > 0; rest /= tensor->shape()[i])
        position += rest % tensor->shape()[i] * tensor->strides()[i];
      for (std::int64_t byte = 0; byte < width; ++byte)
        addresses.push_back(tensor->data() + position * width + byte);
    }
  } else if (const auto* dict = value.get_if<Dict>()) {
    for (const Member& member : dict->members) list_addresses(member.value, out);
  } else if (const auto* list = value.get_if<List>()) {
    for (const Value& item : list->items) list_addresses(item, out);
  } else if (const auto* tuple = value.get_if<Tuple>()) {
    for (const Value& item : tuple->items) list_addresses(item, out);
  }
}

/// Two tensors share a byte in the loaded tree exactly if they did in the saved one.
void require_same_bytes_and_aliasing(const Value& saved, const Value& loaded) {
  std::vector<Addresses> before;
  std::vector<Addresses> after;
  list_addresses(saved, before);
  list_addresses(loaded, after);
  require(same(saved, loaded) && before.size() == after.size(), "the trees differ");
  std::map<const std::byte*, const std::byte*> forward;
  std::map<const std::byte*, const std::byte*> backward;
  for (std::size_t tensor = 0; tensor < before.size(); ++tensor) {
    std::set<const std::byte*> own;
    for (std::size_t i = 0; i < before[tensor].size(); ++i) {
      const std::byte* from = before[tensor][i];
      const std::byte* to = after[tensor].at(i);
      require(*from == *to, "a byte changed");
      require(backward.try_emplace(to, from).first->second == from, "an alias appeared");
      // A lone tensor with gaps is gathered, which parts the elements that it had on one address.
      const bool first_use = own.insert(from).second;
      require(!first_use || forward.try_emplace(from, to).first->second == to, "an alias was lost");
    }
  }
}

TEST_F(Random, TreesOfViewsKeepTheirValuesAliasingAndId) {
  const fs::path path = directory / "tree.mstore";
  for (unsigned seed = 0; seed < effort(600, 30'000); ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    const Value tree = Gardener(seed).grow(0);
    fs::remove(path);
    const std::string id = save_file(tree, path);
    const std::string bytes = read_file(path);
    const OpenOptions options{static_cast<Mode>(seed % 3), true};
    const Value loaded =
        seed % 4 == 0 ? store.load(store.save("m", tree), options) : load_file(path, options);
    ASSERT_NO_THROW(require_same_bytes_and_aliasing(tree, loaded));
    fs::remove(path);
    ASSERT_EQ(save_file(loaded, path), id);
    ASSERT_TRUE(read_file(path) == bytes);
  }
}

}  // namespace
}  // namespace mstore::test
