#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "arena/container.hpp"
#include "mstore/version.hpp"
#include "store/directory.hpp"
#include "store/ref_syntax.hpp"

namespace mstore {

/// The `Commit` of `schema/store.fbs`.
struct Commit {
  std::uint64_t number = 0;
  Digest id;
  std::int64_t created = 0;
  std::uint64_t bytes_added = 0;
  std::uint64_t checksum = 0;
};

/// One name's versions, tags and counter, as one file holds them. Commits are read only when needed, so
/// that a look-up does not slow with a long history.
class History {
 public:
  /// With no file for the name, the history is empty.
  static History read(const StoreDirectory& store, const std::string& name);
  static History read(const StoreDirectory& store, const Digest& name_hash);
  /// One that is kept elsewhere than in a store, and so cannot `write`. `place` is for messages.
  static History in_memory(std::string name, std::string place, std::uint64_t counter,
                           std::vector<Commit> commits, std::map<std::string, std::uint64_t> tags);

  const std::string& name() const { return name_; }
  std::size_t size() const { return size_; }
  std::uint64_t counter() const { return counter_; }
  bool is_new() const { return counter_ == 0; }
  const std::map<std::string, std::uint64_t>& tags() const { return tags_; }

  /// Oldest first.
  Commit at(std::size_t position) const;
  /// Reads them all, and closes the file.
  const std::vector<Commit>& commits() { return loaded(); }
  std::optional<Digest> newest_id() const {
    return size_ > 0 ? std::optional(at(size_ - 1).id) : std::nullopt;
  }
  std::optional<Commit> numbered(std::uint64_t number) const;
  /// Throws `NotFoundError`, or `ConflictError` for an ambiguous id.
  Commit find(const ParsedRef& ref);
  /// Throws `NotFoundError` if there is no version.
  void require() const;
  [[noreturn]] void throw_no_such_seal(const Sha256& seal) const;
  /// The name and its place.
  std::string describe() const;
  Version version(const Commit& commit) const;
  /// In the same order.
  std::vector<Version> versions(const std::vector<Commit>& some) const;

  /// Changes need the name's lock from before `read`, and count once `write` returns.
  Commit append(const Digest& id, std::int64_t created, std::uint64_t bytes_added);
  /// Under its own number, which must be vacant and not above the counter.
  Commit insert(Commit commit);
  void reserve_numbers(std::uint64_t highest) { counter_ = std::max(counter_, highest); }
  /// `doomed` is oldest first. Their tags go with them.
  void erase(const std::vector<Commit>& doomed);
  /// False if it was there already.
  bool set_tag(const std::string& tag, std::uint64_t number) {
    return std::exchange(tags_[tag], number) != number;
  }
  void erase_tag(const std::string& tag);
  void write();

 private:
  History(std::optional<StoreDirectory> store, std::string place)
      : store_(std::move(store)), place_(std::move(place)) {}
  const StoreDirectory& store() const;
  std::vector<Commit>& loaded();
  void check(const Commit& commit) const;
  Commit with_id(const std::string& prefix);
  std::string hint_for_tag(const std::string& tag) const;

  std::optional<StoreDirectory> store_;
  std::string place_;
  os::File file_;
  std::string name_;
  std::uint64_t counter_ = 0;
  std::map<std::string, std::uint64_t> tags_;
  std::size_t size_ = 0;
  std::optional<std::vector<Commit>> commits_;
};

/// The names that have a version, sorted.
std::vector<std::string> list_names(const StoreDirectory& store);

}  // namespace mstore
