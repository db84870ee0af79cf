#pragma once

#include <chrono>
#include <vector>

#include "remote/pack_writer.hpp"
#include "transfer/remote_notes.hpp"

namespace mstore {

/// The chunks that a push may name: those that a root's indexes list, and those that it has uploaded. They
/// stay so until a gc commits. For one thread at a time.
class Stock {
 public:
  /// `notes` is null for a writer that has no store.
  Stock(const net::Call& call, remote::Client& client, const RemoteNotes* notes, remote::RootPtr root);

  remote::Holdings& holdings() { return holdings_; }
  remote::PackWriter& packs() { return packs_; }

  /// Whether everything in it may still be named under this root.
  bool holds_under(const remote::Root& root) const;
  /// Counts the packs that are on their way as if they had arrived, so that the records that name them can
  /// travel beside them. No commit may be made before `flush`.
  void seal();
  /// Waits for the packs that are on their way.
  void flush();
  /// Enters in `next` an index of the packs that have arrived and of these models, joined with small ones so
  /// that they stay few. Repeated for a later root, it uploads nothing. Needs `holds_under(next)`.
  void enter_index(const net::Call& call, remote::Root& next, std::span<const Digest> models);
  /// Takes note of the packs that have arrived; false if no commit has yet to list any.
  bool gather();
  /// After the commit that `enter_index` was for. Until one has `named` them in a version, gc may drop the
  /// packs from the indexes, so they stay this push's own.
  void committed(const remote::Root& root, bool named);

  /// For a push that starts again under a later root.
  std::vector<remote::PieceTable> own_packs();
  void take_over(std::vector<remote::PieceTable> packs);

 private:
  void read_indexes();
  void read_uploads();
  void own(std::vector<remote::PieceTable> packs);

  const net::Call& call_;
  remote::Client& client_;
  const RemoteNotes* const notes_;
  const remote::RootPtr root_;
  remote::Holdings holdings_;
  /// The root's indexes that could be read, and ours since.
  std::vector<std::pair<remote::Reference, remote::PieceTable>> indexes_;
  std::vector<remote::PieceTable> uncommitted_;
  /// Own packs that an index lists, and the keys of those that an earlier push left so.
  std::vector<remote::PieceTable> unnamed_;
  std::vector<remote::Key> noted_;

  struct NewIndex {
    remote::Reference reference;
    remote::PieceTable table;
    std::vector<remote::Key> replaced;
  };
  std::optional<NewIndex> new_index_;
  remote::PackWriter packs_;
};

}  // namespace mstore
