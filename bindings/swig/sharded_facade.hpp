#pragma once

// What mstore.distributed needs. Only Python wraps this.

#ifndef SWIG
#include "graph_facade.hpp"
#include "place_facade.hpp"
#include "sharded/outline.hpp"
#else
// clang-format off
%newobject values;
%newobject mapped;
// clang-format on
#endif

namespace mstore {
namespace facade {

/// `sharded::save`. `seat` is (rank, ranks). `exchange` takes (sends, receives), which are lists of (peer,
/// address, length). `values` is a dict, and each of `holdings` is (path, is_replica, whole shape, offsets)
/// for one of its members, with None for the last two unless that is a shard.
Value save_sharded(const HistoryHandle& target, const std::string& name, const Value& holdings,
                   const Value& values, const Value& metadata, const Value& options, const Value& seat,
                   const Callback& exchange);
void withdraw_from_save(const std::string& cause, const Value& seat, const Callback& exchange);

class OutlineHandle {
 public:
  explicit OutlineHandle(const ModelHandle& model);

  /// Each is (path, is_value, is_container, dtype's code, shape), of which only one tensor has the last two.
  Value items() const;
  /// A list, for these positions in `items`.
  Tree* values(const Value& positions) const;
  /// Each read is (position in `items`, offsets, lengths, address, bytes).
  void read_into(const Value& reads) const;
  /// The whole tensor. Not for a remote's model, which would keep it.
  Tree* mapped(const Value& position) const;

 private:
  std::uint32_t entry_at(const Value& position) const;

  std::shared_ptr<Source> source_;
  sharded::Outline outline_;
};

}  // namespace facade
}  // namespace mstore
