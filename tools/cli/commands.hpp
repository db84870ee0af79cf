#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "mstore/mxnet.hpp"
#include "mstore/store.hpp"

namespace mstore::cli {

/// Exit statuses.
inline constexpr int fine = 0;
inline constexpr int failed = 1;
inline constexpr int bad_usage = 2;

/// Everything that the command line can say; each command reads its own part.
struct Arguments {
  std::optional<std::string> store_path;
  std::optional<std::string> remote;
  bool json = false;

  /// The positional arguments, in order.
  std::string first;
  std::string second;
  std::vector<std::string> many;
  std::optional<std::string> target;
  std::optional<std::string> name;

  std::vector<std::string> select;
  std::vector<std::string> exclude;
  std::string subtree;
  std::vector<std::string> tags;
  std::vector<std::string> filters;
  std::string format;
  std::optional<std::string> cache_dir;
  std::optional<std::string> expect;
  std::optional<std::string> tensors;
  std::vector<std::string> deletions;
  std::vector<std::string> metadata;
  std::vector<std::string> files;
  std::optional<std::string> base;
  std::optional<std::size_t> keep;
  std::optional<std::uint32_t> wait_seconds;
  std::optional<std::chrono::milliseconds> older_than;
  std::optional<std::chrono::milliseconds> grace;
  std::optional<std::chrono::milliseconds> interval;
  bool all = false;
  bool stats = false;
  bool direct = false;
  bool sizes = false;
  bool dry_run = false;
  bool quantize = false;
  bool dot = false;
  bool no_base = false;
  bool no_repack = false;
  bool raw = false;
  bool verify = false;
  bool follow = false;
  std::optional<std::string> graph;
  mxnet::ExportOptions mxnet;
  /// One of MXNet's own options was given.
  bool mxnet_options = false;

  Store store() const { return store_path ? Store(*store_path) : Store(); }
};

/// Returns the exit status.
using Run = int (*)(const Arguments&);

int run_inspect(const Arguments& arguments);
int run_import(const Arguments& arguments);
int run_derive(const Arguments& arguments);
int run_export(const Arguments& arguments);
int run_checkout(const Arguments& arguments);
int run_convert(const Arguments& arguments);
int run_cat(const Arguments& arguments);
int run_cp(const Arguments& arguments);
int run_push(const Arguments& arguments);
int run_pull(const Arguments& arguments);
int run_ls(const Arguments& arguments);
int run_log(const Arguments& arguments);
int run_diff(const Arguments& arguments);
int run_du(const Arguments& arguments);
int run_tree(const Arguments& arguments);
int run_seal(const Arguments& arguments);
int run_verify(const Arguments& arguments);
int run_tag(const Arguments& arguments);
int run_untag(const Arguments& arguments);
int run_promote(const Arguments& arguments);
int run_rollback(const Arguments& arguments);
int run_rm(const Arguments& arguments);
int run_prune(const Arguments& arguments);
int run_gc(const Arguments& arguments);

}  // namespace mstore::cli
