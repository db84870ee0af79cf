// The commands that move versions between a store and another, or a remote.

#include <algorithm>
#include <set>
#include <utility>

#include "commands.hpp"
#include "console.hpp"
#include "reporting.hpp"
#include "store/ref_syntax.hpp"
#include "targets.hpp"

namespace mstore::cli {
namespace {

/// For each version, the tags that the call moved to it.
std::vector<std::vector<std::string>> moved_tags_each(const TransferReport& report) {
  std::set<std::string> unreported(report.moved_tags.begin(), report.moved_tags.end());
  std::vector<std::vector<std::string>> each;
  for (const Version& version : report.versions) {
    std::erase_if(each.emplace_back(version.tags),
                  [&](const std::string& tag) { return unreported.erase(cat(version.name, ":", tag)) == 0; });
  }
  return each;
}

void print_versions(const TransferReport& report, const std::string& fate) {
  const std::vector<std::vector<std::string>> moved = moved_tags_each(report);
  for (std::size_t i = 0; i < report.versions.size(); ++i) {
    const Version& version = report.versions[i];
    const bool has_base = i < report.bases.size() && !report.bases[i].empty();
    print_version(version, report.moved_bytes_each[i],
                  has_base ? cat(fate, ", with the base ", printable(report.bases[i])) : fate);
    for (const std::string& tag : moved[i])
      print(cat("moved the tag ", version.name, ":", tag, " to ", version.ref()));
  }
}

/// `fate` is "sent" or "received", and `direction` "to" or "from".
int report_transfer(const Arguments& arguments, const TransferReport& report, const std::string& fate,
                    const std::string& direction, const Remote& remote) {
  if (as_json(arguments, report)) return fine;
  print_versions(report, fate);
  print(cat(fate, " ", size_text(report.moved_bytes), " ", direction, " the remote ",
            quote(remote.location())));
  if (report.moved_bytes < report.raw_bytes) {
    const std::uint64_t saved = report.raw_bytes - report.moved_bytes;
    print(cat("coding saved ", size_text(saved), " of ", size_text(report.raw_bytes), " (",
              share_text(saved, report.raw_bytes), ")"));
  }
  return fine;
}

std::vector<Ref> refs_of(const Arguments& arguments) {
  return {arguments.many.begin(), arguments.many.end()};
}

void report_followed(const Arguments& arguments, const Version& version, const TransferReport& report) {
  if (arguments.json) {
    Value row = plain(version);
    row.as<Dict>().append("moved_bytes", report.moved_bytes);
    row.as<Dict>().append("raw_bytes", report.raw_bytes);
    row.as<Dict>().append("moved_tags", plain(report.moved_tags));
    print_json_line(row);
  } else {
    print_version(version, report.moved_bytes, "received");
  }
  flush_output();
}

/// Only a signal or an error ends it.
[[noreturn]] void follow(const Arguments& arguments, const Remote& remote, const PullOptions& options) {
  WatchOptions watching;
  if (arguments.interval) watching.interval = *arguments.interval;
  TransferReport pulled;
  std::vector<Watch> watches;
  for (const Ref& ref : refs_of(arguments)) {
    // Each watch pulls by itself, so none would notice.
    if (options.name && parse_ref(ref.text()).name != parse_ref(arguments.many[0]).name)
      throw ArgumentError("--as takes refs of one name; follow each name in a command of its own");
    watches.push_back(arguments.store().follow(remote, ref, options, watching,
                                               [&](const TransferReport& report) { pulled = report; }));
  }
  for (;; pause_for(watching.interval)) {
    for (Watch& watch : watches) {
      if (const std::optional<Version> version = watch.poll())
        report_followed(arguments, *version, std::exchange(pulled, {}));
    }
  }
}

}  // namespace

int run_cp(const Arguments& arguments) {
  if (arguments.many.size() < 2)
    throw ArgumentError("cp takes one or more refs, then the other store's directory");
  const std::vector<Ref> refs(arguments.many.begin(), arguments.many.end() - 1);
  const Store other = other_store(arguments, arguments.many.back());
  const TransferReport report = arguments.store().copy_with_report(refs, other);
  if (!arguments.json) {
    print_versions(report, "added");
    print(cat("sent ", size_text(report.moved_bytes), " to the store ", quote(other.path().string())));
    return fine;
  }
  const std::vector<std::vector<std::string>> moved = moved_tags_each(report);
  List rows;
  for (std::size_t i = 0; i < report.versions.size(); ++i) {
    Dict& row = rows.items.emplace_back(plain(report.versions[i])).as<Dict>();
    row.append("moved_bytes", report.moved_bytes_each[i]);
    row.append("moved_tags", plain(moved[i]));
  }
  print_json(rows);
  return fine;
}

int run_push(const Arguments& arguments) {
  if (arguments.base && (arguments.no_base || arguments.raw))
    throw ArgumentError(cat("choose one of --base and ", arguments.raw ? "--raw" : "--no-base"));
  const Remote remote = remote_of_transfer(arguments, "push");
  PushOptions options{.all = arguments.all,
                      .find_base = !arguments.no_base,
                      .compress = !arguments.raw,
                      .expect = expectation(arguments, remote)};
  if (arguments.base) options.base = Ref(*arguments.base);
  return report_transfer(arguments, arguments.store().push(remote, refs_of(arguments), options), "sent", "to",
                         remote);
}

int run_pull(const Arguments& arguments) {
  if (arguments.interval && !arguments.follow) throw ArgumentError("--interval needs --follow");
  const Remote remote = remote_of_transfer(arguments, "pull");
  const PullOptions options{.all = arguments.all, .name = arguments.name, .verify = arguments.verify};
  if (arguments.follow) follow(arguments, remote, options);
  return report_transfer(arguments, arguments.store().pull(remote, refs_of(arguments), options), "received",
                         "from", remote);
}

}  // namespace mstore::cli
