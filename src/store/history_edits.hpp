#pragma once

#include <vector>

#include "mstore/store.hpp"
#include "store/history.hpp"

// What tagging and removing do to a history, in a store or in a remote. The caller writes it back.
namespace mstore::edit {

/// Throws `ConflictError` unless the tag is held as expected; with no tag, unless the newest version is.
void require_expected(const History& history, const std::string& tag, const Expect& expect);

Version tag(History& history, const ParsedRef& ref, const std::string& tag, const Expect& expect);
Version promote(History& history, const ParsedRef& ref, const std::string& tag,
                const PromoteOptions& options);
Version rollback(History& history, const std::string& tag);
/// As `promote` if the tag has been promoted before. False if it was there already.
bool move_tag(History& history, const std::string& tag, std::uint64_t number);

/// Throws `ArgumentError` unless `all` suits the ref.
ParsedRef parse_removal(const Ref& ref, bool all);
/// These return what they removed, newest first.
std::vector<Version> remove(History& history, const ParsedRef& ref, bool all);
std::vector<Version> prune(History& history, std::size_t keep, const PruneOptions& options);

std::vector<Version> log(History& history);

}  // namespace mstore::edit
