#pragma once

#include <set>
#include <string>

#include "hub/service.hpp"

namespace mstore::hub {

/// Files on their way from the hub, in ranges. Each has a note beside it of how far each range has come, so
/// that another process can go on. Neither is synced, since the hash has the last word.
class Downloads {
 public:
  /// The files' paths start with `stem`, and the caller keeps other processes from them.
  Downloads(net::Call call, const Service& service, const Listing& listing, std::string stem)
      : call_(std::move(call)), service_(service), listing_(listing), stem_(std::move(stem)) {}

  /// Once it returns, each is whole and has the hub's hash.
  void fetch(const std::set<std::string>& files);
  std::string path_of(const std::string& file) const { return stem_ + listing_.files.at(file).hash; }

 private:
  struct Job;

  std::set<std::string> attempt(const std::set<std::string>& files) const;
  void prepare(Job& job) const;
  void fetch_part(const net::Call& call, const Job& job, std::size_t part) const;
  void require_hash(const std::string& file) const;

  const net::Call call_;
  const Service& service_;
  const Listing& listing_;
  const std::string stem_;
  bool in_ranges_ = true;
};

}  // namespace mstore::hub
