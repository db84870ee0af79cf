#pragma once

#include <condition_variable>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "sharded/link.hpp"
#include "support/support.hpp"

namespace mstore::test {

/// Joins ranks that are threads. As with gloo, a message leaves only once its receiver asks for it.
class Switchboard {
 public:
  using Messages = std::span<const sharded::Link::Message>;

  explicit Switchboard(std::uint32_t ranks) : changed_(ranks) {}

  /// False if a peer has left.
  bool exchange(std::uint32_t rank, Messages sends, Messages receives) {
    std::unique_lock lock(mutex_);
    for (const auto& [peer, bytes] : sends) connect(rank, peer, &Line::sent, bytes);
    for (const auto& [peer, bytes] : receives) connect(peer, rank, &Line::awaited, bytes);
    bool complete = true;
    const auto finish = [&](std::uint32_t peer, std::span<std::byte>& own_end) {
      changed_[rank].wait(lock, [&] { return own_end.empty() || gone_.contains(peer); });
      complete &= own_end.empty();
      own_end = {};
    };
    for (const auto& message : sends) finish(message.peer, lines_[{rank, message.peer}].sent);
    for (const auto& message : receives) finish(message.peer, lines_[{message.peer, rank}].awaited);
    return complete;
  }
  void leave(std::uint32_t rank) {
    const std::lock_guard lock(mutex_);
    gone_.insert(rank);
    for (std::condition_variable& changed : changed_) changed.notify_one();
  }

 private:
  struct Line {
    std::span<std::byte> sent;
    std::span<std::byte> awaited;
  };

  void connect(std::uint32_t from, std::uint32_t to, std::span<std::byte> Line::* end,
               std::span<std::byte> bytes) {
    Line& line = lines_[{from, to}];
    line.*end = bytes;
    if (line.sent.empty() || line.awaited.empty()) return;
    EXPECT_EQ(line.sent.size(), line.awaited.size());
    std::memcpy(line.awaited.data(), line.sent.data(), std::min(line.sent.size(), line.awaited.size()));
    line = {};
    changed_[from].notify_one();
    changed_[to].notify_one();
  }

  std::mutex mutex_;
  /// By rank.
  std::vector<std::condition_variable> changed_;
  std::map<std::pair<std::uint32_t, std::uint32_t>, Line> lines_;
  std::set<std::uint32_t> gone_;
};

class ThreadLink final : public sharded::Link {
 public:
  /// It is cut off after `lifetime` exchanges.
  ThreadLink(Switchboard& board, std::uint32_t own, std::uint32_t count, std::size_t lifetime = SIZE_MAX)
      : Link(own, count), board_(board), lifetime_(lifetime) {}
  ~ThreadLink() override { board_.leave(rank); }

  void exchange(std::span<const Message> sends, std::span<const Message> receives) override {
    if (lifetime_ == 0) {
      board_.leave(rank);
      throw Error("cut off");
    }
    --lifetime_;
    for (const std::span<const Message> messages : {sends, receives}) {
      std::uint64_t bytes = 0;
      for (const Message& message : messages) bytes += message.bytes.size();
      traffic += bytes;
      most_at_once = std::max(most_at_once, bytes);
    }
    if (!board_.exchange(rank, sends, receives)) throw Error("a peer has gone");
  }

  /// Bytes, both ways.
  std::uint64_t traffic = 0;
  /// In one direction.
  std::uint64_t most_at_once = 0;

 private:
  Switchboard& board_;
  std::size_t lifetime_;
};

}  // namespace mstore::test
