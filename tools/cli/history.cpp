// The commands that change a name's tags and versions.

#include "commands.hpp"
#include "reporting.hpp"
#include "store/ref_syntax.hpp"
#include "targets.hpp"

namespace mstore::cli {
namespace {

int report_holder(const Arguments& arguments, const std::string& tag, const Version& version) {
  if (!as_json(arguments, version)) print(cat(version.name, ":", tag, " is ", version.ref()));
  return fine;
}

int report_removed(const Arguments& arguments, const std::vector<Version>& removed) {
  if (as_json(arguments, removed)) return fine;
  for (const Version& version : removed)
    print(cat(arguments.dry_run ? "would remove " : "removed ", version.ref()));
  if (removed.empty()) {
    complain("nothing to remove");
  } else if (!arguments.dry_run) {
    complain(cat("run 'mstore ", arguments.remote ? "--remote REMOTE " : "", "gc' to free the bytes"));
  }
  return fine;
}

}  // namespace

int run_tag(const Arguments& arguments) {
  const Version version = in_place(arguments, [&](const auto& place) {
    return place.tag(arguments.first, arguments.second, expectation(arguments, place));
  });
  return report_holder(arguments, arguments.second, version);
}

int run_untag(const Arguments& arguments) {
  in_place(arguments, [&](const auto& place) { place.untag(arguments.first, arguments.second); });
  if (arguments.json) print_json(Dict{{"name", arguments.first}, {"tag", arguments.second}});
  return fine;
}

int run_promote(const Arguments& arguments) {
  const Version version = in_place(arguments, [&](const auto& place) {
    PromoteOptions options{.expect = expectation(arguments, place)};
    if (arguments.keep) options.keep = *arguments.keep;
    return place.promote(arguments.first, arguments.second, options);
  });
  return report_holder(arguments, arguments.second, version);
}

int run_rollback(const Arguments& arguments) {
  const ParsedRef ref = parse_ref(arguments.first);
  if (ref.kind != ParsedRef::Kind::tag) {
    throw ArgumentError(cat(quote(arguments.first), " names no tag; write the tag to move back, as in ",
                            quote(ref.name + ":live"), ", or promote the version that you want"));
  }
  const Version version =
      in_place(arguments, [&](const auto& place) { return place.rollback(ref.name, ref.text); });
  return report_holder(arguments, ref.text, version);
}

int run_rm(const Arguments& arguments) {
  const std::vector<Version> removed =
      in_place(arguments, [&](const auto& place) { return place.remove(arguments.first, arguments.all); });
  return report_removed(arguments, removed);
}

int run_prune(const Arguments& arguments) {
  if (!arguments.keep && !arguments.older_than)
    throw ArgumentError("--keep is required, unless you give --older-than");
  const std::vector<Version> removed = in_place(arguments, [&](const auto& place) {
    return place.prune(arguments.first, arguments.keep.value_or(1),
                       {arguments.older_than, arguments.dry_run});
  });
  return report_removed(arguments, removed);
}

}  // namespace mstore::cli
