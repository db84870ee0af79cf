#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace mstore::sharded {

/// How the ranks of one save reach each other. Rank 0 coordinates.
class Link {
 public:
  struct Message {
    std::uint32_t peer;
    std::span<std::byte> bytes;
  };

  Link(std::uint32_t own_rank, std::uint32_t rank_count) : rank(own_rank), ranks(rank_count) {}
  virtual ~Link() = default;

  /// Sends and receives all of these at once: at most one each way for a peer, and none empty. If a peer has
  /// gone, it throws once it has done with the others.
  virtual void exchange(std::span<const Message> sends, std::span<const Message> receives) = 0;

  const std::uint32_t rank;
  const std::uint32_t ranks;
};

/// One rank's side of a save's collective steps. A rank that fails skips its own work from then on, but still
/// takes every step, so that no other waits for it in vain. All learn of it at the next `announce` after a
/// `gather`.
class Party {
 public:
  explicit Party(Link& link) : link_(link) {}

  bool is_coordinator() const { return link_.rank == 0; }
  bool is_sound() const { return !failure_ && !peer_failed_; }
  /// Does `work` if all is sound, and keeps what it throws.
  void attempt(const std::function<void()>& work);
  /// As the link's, even after a failure, and it keeps what that throws.
  void exchange(std::span<const Link::Message> sends, std::span<const Link::Message> receives);
  /// Another rank has failed, and will tell the coordinator why.
  void note_peer_failure() { peer_failed_ = true; }

  /// Passes messages up a tree to the coordinator. A rank takes those of a few later ranks, in their order,
  /// and then makes its own, which stands for them too.
  void reduce(const std::function<void(std::uint32_t rank, std::string_view)>& take,
              const std::function<std::string()>& make);
  /// Passes the coordinator's message down that tree. It counts only while all is sound.
  std::string broadcast(std::string message);
  /// The coordinator is given each rank's message in turn, or the cause of its failure.
  void gather(const std::function<std::string()>& make, const std::function<void(std::string_view)>& take);
  /// Returns the coordinator's short message, which goes straight to each rank. Throws on all if any has
  /// failed.
  std::string announce(std::string message);

 private:
  enum class Status : char { sound, skipped, failed, in_conflict, mistaken };

  void keep_failure(const std::function<void()>& work);
  std::string failure_message() const;
  [[noreturn]] static void throw_from(std::string_view message);
  void send(std::uint32_t peer, std::string message);
  std::string receive(std::uint32_t peer);
  /// In the tree, nearest first.
  std::vector<std::uint32_t> children() const;
  std::uint32_t parent() const { return link_.rank & (link_.rank - 1); }
  /// These two tell of a failure, but not of its cause.
  void pass_on(std::uint32_t peer, const std::string& message);
  std::string take_from(std::uint32_t peer);

  Link& link_;
  std::exception_ptr failure_;
  /// Whether `failure_` is another rank's, and names it.
  bool is_relayed_ = false;
  bool peer_failed_ = false;
};

}  // namespace mstore::sharded
