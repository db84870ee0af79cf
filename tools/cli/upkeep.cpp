// The commands that check a store or a remote, and free its space.

#include "api/sources.hpp"
#include "commands.hpp"
#include "mstore/files.hpp"
#include "os/file.hpp"
#include "reporting.hpp"
#include "targets.hpp"

namespace mstore::cli {
namespace {

VerifyReport verify_file(const std::string& path) {
  try {
    const Model model = open_file(path);
    if (!has_checksums(model)) warn(cat(quote(path), " has no checksums, so a changed value would not show"));
    return model.verify();
  } catch (const CorruptError& error) {
    return {.damaged = {{"", {}, error.what()}}};
  }
}

VerifyReport verify_target(const Arguments& arguments) {
  if (!arguments.target) return in_place(arguments, [](const auto& place) { return place.verify(); });
  const std::string& target = *arguments.target;
  if (arguments.remote) return remote_at(*arguments.remote).verify(target);
  if (!means_path(arguments, target)) return as_ref(target, [&] { return arguments.store().verify(target); });
  return is_store(os::absolute(target)) ? Store(target).verify() : verify_file(target);
}

GcReport collect_store(const Arguments& arguments) {
  if (arguments.grace) throw ArgumentError("--grace needs --remote; a store's gc frees the bytes at once");
  GcOptions options{.dry_run = arguments.dry_run, .repack = !arguments.no_repack};
  if (arguments.wait_seconds) options.wait = std::chrono::seconds(*arguments.wait_seconds);
  require_place(arguments);
  return arguments.store().gc(options);
}

GcReport collect_remote(const Arguments& arguments) {
  if (arguments.wait_seconds) throw ArgumentError("a remote's gc waits for nobody; leave out --wait");
  RemoteGcOptions options{.dry_run = arguments.dry_run, .repack = !arguments.no_repack};
  if (arguments.grace) options.grace = std::chrono::ceil<std::chrono::seconds>(*arguments.grace);
  require_place(arguments);
  return remote_at(*arguments.remote).gc(options);
}

}  // namespace

int run_verify(const Arguments& arguments) {
  const VerifyReport report = verify_target(arguments);
  if (!as_json(arguments, report)) {
    for (const Damage& damage : report.damaged) {
      print(cat(styled("damaged", Style::red), damage.tensor.empty() ? "" : " " + quote(damage.tensor),
                damage.versions.empty() ? "" : " in ", join(damage.versions, ", "), ": ",
                printable(damage.cause)));
    }
    if (report.ok())
      print(cat(styled("ok", Style::green), ": ", size_text(report.checked_bytes), " checked"));
  }
  return report.ok() ? fine : failed;
}

int run_gc(const Arguments& arguments) {
  const GcReport report = arguments.remote ? collect_remote(arguments) : collect_store(arguments);
  if (as_json(arguments, report)) return fine;
  print(cat(arguments.dry_run ? "would free about " : "freed ", size_text(report.freed_bytes), " (",
            counted(report.removed_segments, arguments.remote ? "pack" : "segment"), " removed, ",
            report.repacked_segments, " repacked)"));
  if (report.healed_chunks > 0)
    print(cat(arguments.dry_run ? "would heal " : "healed ", counted(report.healed_chunks, "damaged chunk")));
  if (report.dead_bytes > 0)
    print(cat(size_text(report.dead_bytes), " that no version uses stay, ",
              arguments.remote ? "until their grace ends or their packs are repacked"
                               : "in segments that were not repacked"));
  return fine;
}

}  // namespace mstore::cli
