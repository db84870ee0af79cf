#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/globs.hpp"
#include "mstore/model.hpp"

namespace mstore {

/// Which of a folder's or a repository's files the user wants, by their relative paths.
class FileFilter {
 public:
  /// `within` is "" or a subfolder, as "unet/".
  FileFilter(const Globs& select, const Globs& exclude, std::string within);

  bool selects() const { return !select_.empty(); }
  bool is_narrowed() const { return selects() || !exclude_.empty(); }
  /// Where `select` gives this very name; past its end if it does not.
  std::size_t position_of(const std::string& path) const;
  bool names(const std::string& path) const { return position_of(path) < select_.size(); }
  /// A glob that matches a folder excludes all that is in it.
  bool excludes(const std::string& path) const;
  /// To be asked of every file, since `report` goes by what it has seen.
  bool takes(const std::string& path);
  /// As `takes`, for a folder that need not be listed if the answer is no.
  bool enters(const std::string& folder);

  /// Throws `NotFoundError` if a glob of `exclude` has matched nothing.
  void require_exclusions_matched(const std::string& origin) const;
  /// Warns of globs of `select` that have matched nothing, and of the configuration files that it has left
  /// out of the top folder or of `folders`, which hold the weights.
  void report(const std::string& origin, const std::set<std::string>& folders) const;

 private:
  Globs select_;
  GlobSet selected_;
  Globs exclude_;
  std::string within_;
  Globs idle_selections_;
  Globs idle_exclusions_;
  std::vector<std::string> unselected_configuration_;
};

}  // namespace mstore
