#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "store/directory.hpp"

namespace mstore {

/// The name of a folder for this remote's cache.
std::string cache_folder_name(const std::string& location);

/// What a cache knows of its remote, as small text files in `.remote/`. That folder is what tells a cache
/// from an ordinary store. A note that is damaged counts as none.
class CacheNotes {
 public:
  explicit CacheNotes(StoreDirectory store) : store_(std::move(store)), folder_(store_.root() + "/.remote") {}

  /// Whose versions the cache holds.
  struct Origin {
    Digest identity;
    /// Where that remote has been seen, as `printable` gives them.
    std::vector<std::string> locations;

    bool is_at(const std::string& location) const;
  };
  /// What a ref named when the remote was asked.
  struct Answer {
    std::uint64_t number = 0;
    Digest id;

    bool operator==(const Answer&) const = default;
  };

  /// Whether the folder holds a store that is no cache. Throws if it holds something else.
  bool is_ordinary_store() const;
  void create() const;

  /// Empty if the versions are nobody's.
  std::optional<Origin> origin() const;
  /// These two need the cache's lock. `clear` takes the origin away first.
  void set_origin(const Origin& origin) const;
  void clear() const;

  /// Newest first; none if the remote said that the ref is gone. Empty if it was never asked.
  std::optional<std::vector<Answer>> answers(const std::string& ref) const;
  /// Takes no lock, and does nothing where it cannot write.
  void set_answers(const std::string& ref, const std::vector<Answer>& answers) const;

 private:
  std::string origin_file() const { return folder_ + "/origin"; }
  std::string answers_file(const std::string& ref) const;

  StoreDirectory store_;
  std::string folder_;
};

}  // namespace mstore
