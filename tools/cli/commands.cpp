#include "commands.hpp"

#include <algorithm>

#include "api/plain.hpp"
#include "api/sources.hpp"
#include "base/text.hpp"
#include "formats/input.hpp"
#include "formats/mxnet/checkpoint.hpp"
#include "mstore/files.hpp"
#include "terminal.hpp"

namespace mstore::cli {
namespace {

bool is_path(const std::string& target) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(target, ignored));
}

/// A target that is no path may still have been meant as one.
template <typename Work>
auto as_ref(const std::string& target, Work&& work) {
  const auto explain = [&](const Error& error) {
    return NotFoundError(cat("there is no file or folder ", quote(target), ", and ", error.what()));
  };
  try {
    return work();
  } catch (const NotFoundError& error) {
    throw explain(error);
  } catch (const ArgumentError& error) {
    throw explain(error);
  }
}

/// Prints `report` as JSON if that was asked for.
template <typename Report>
bool as_json(const Arguments& arguments, const Report& report) {
  if (arguments.json) print_json(plain(report));
  return arguments.json;
}

CommitOptions commit_options(const Arguments& arguments) {
  if (!arguments.expect) return {arguments.tags, {}};
  return {arguments.tags,
          *arguments.expect == "absent" ? Expect::absent() : arguments.store().resolve(*arguments.expect)};
}

std::pair<std::string, std::string> split_assignment(const std::string& text) {
  const std::size_t split = text.find('=');
  if (split == std::string::npos) throw ArgumentError(cat(quote(text), " has no '='; write NAME=VALUE"));
  return {text.substr(0, split), text.substr(split + 1)};
}

void print_commit(const Version& version) {
  print(cat(styled(version.ref(), Style::bold), "  ", version.id.substr(0, 12), "  ",
            size_text(version.bytes_added), " added"));
}

int report_commit(const Arguments& arguments, const Version& version) {
  if (!as_json(arguments, version)) print_commit(version);
  return 0;
}

int report_paths(const Arguments& arguments, const std::vector<std::filesystem::path>& written) {
  const std::vector<std::string> paths(written.begin(), written.end());
  if (as_json(arguments, paths)) return 0;
  for (const std::string& path : paths) print(printable(path));
  return 0;
}

bool writes_mxnet(const Arguments& arguments) {
  const bool chosen =
      arguments.format == "mxnet" || (arguments.format.empty() && mxnet::symbol_path_for(arguments.second));
  if (!chosen && arguments.mxnet_options) throw ArgumentError("MXNet's options need --format mxnet");
  return chosen;
}

int export_mxnet(const Arguments& arguments, const Model& model) {
  const std::string& prefix = arguments.second;
  const mxnet::ExportedPaths paths =
      mxnet::export_model(model, prefix, mxnet::options_for(model, prefix, arguments.mxnet));
  std::vector<std::filesystem::path> written = {paths.params_path};
  if (paths.symbol_path) written.insert(written.begin(), *paths.symbol_path);
  return report_paths(arguments, written);
}

int report_removed(const Arguments& arguments, const std::vector<Version>& removed) {
  if (as_json(arguments, removed)) return 0;
  for (const Version& version : removed) print(cat("removed ", version.ref()));
  print(removed.empty() ? "nothing to remove" : "run 'mstore gc' to free the bytes");
  return 0;
}

void add_changes(Table& table, const std::string& kind, const NameChanges& changes,
                 const std::vector<ChangeSize>& sizes = {}) {
  for (const std::string& name : changes.added) table.add({{"+", Style::green}, kind, name});
  for (const std::string& name : changes.removed) table.add({{"-", Style::red}, kind, name});
  auto size = sizes.begin();
  for (const std::string& name : changes.changed) {
    std::string detail;
    if (size != sizes.end() && size->name == name) {
      detail = cat(count_text(size->changed_elements), " of ", count_text(size->elements), " elements, max ",
                   number_text(size->max_abs), ", relative ", number_text(size->relative));
      ++size;
    }
    table.add({{"~", Style::yellow}, kind, name, detail});
  }
}

}  // namespace

Model Arguments::open(const std::string& target) const {
  return is_path(target) ? open_file(target) : as_ref(target, [&] { return store().open(target); });
}

int run_import(const Arguments& arguments) {
  return report_commit(arguments,
                       arguments.store().import_model(arguments.first, arguments.second, arguments.select,
                                                      commit_options(arguments)));
}

int run_derive(const Arguments& arguments) {
  Changes changes{.remove = arguments.deletions};
  if (arguments.tensors) {
    const Model source = arguments.open(*arguments.tensors);
    for (const std::string& name : source.names()) changes.tensors.append(name, source.get(name));
  }
  for (const std::string& assignment : arguments.metadata) {
    const auto [key, value] = split_assignment(assignment);
    changes.attachments.metadata.set(key, value);
  }
  for (const std::string& assignment : arguments.files) {
    const auto [name, path] = split_assignment(assignment);
    changes.attachments.files[name] = Bytes(std::string(InputFile(os::File::open(path)).bytes()));
  }
  if (arguments.graph) changes.attachments.graph = Graph::load(*arguments.graph);
  return report_commit(arguments, arguments.store().derive(arguments.first, arguments.name, changes,
                                                           commit_options(arguments)));
}

int run_export(const Arguments& arguments) {
  if (writes_mxnet(arguments)) return export_mxnet(arguments, arguments.store().open(arguments.first));
  return report_paths(arguments,
                      arguments.store().export_model(arguments.first, arguments.second, arguments.format));
}

int run_convert(const Arguments& arguments) {
  if (arguments.quantize) return run_quantize(arguments);
  if (writes_mxnet(arguments))
    return export_mxnet(arguments, open_path(arguments.first, Mode::readonly, arguments.select));
  return report_paths(arguments,
                      convert(arguments.first, arguments.second, arguments.format, arguments.select));
}

int run_cp(const Arguments& arguments) {
  const std::vector<Ref> refs(arguments.many.begin(), arguments.many.end() - 1);
  const std::vector<Version> copies = arguments.store().copy(refs, Store(arguments.many.back()));
  if (!as_json(arguments, copies)) std::ranges::for_each(copies, print_commit);
  return 0;
}

int run_ls(const Arguments& arguments) {
  const Store store = arguments.store();
  List rows;
  Table table("lrrlll");
  table.heading({"NAME", "VERSIONS", "NEWEST", "ID", "CREATED", "TAGS"});
  for (const std::string& name : store.names()) {
    std::vector<Version> log;
    try {
      log = store.log(name);
    } catch (const NotFoundError&) {
      continue;  // Removed since it was listed.
    }
    std::vector<std::string> tags;
    for (const Version& version : log) tags.insert(tags.end(), version.tags.begin(), version.tags.end());
    table.add({{name, Style::bold},
               count_text(log.size()),
               cat("v", log[0].number),
               log[0].id.substr(0, 12),
               time_text(log[0].created),
               {join(tags, ", "), Style::cyan}});
    rows.items.push_back(plain(log[0]));
    rows.items.back().as<Dict>().append("versions", log.size());
  }
  if (arguments.json) {
    print_json(rows);
  } else if (rows.items.empty()) {
    std::fprintf(stderr, "%s holds no models; add one with 'mstore import SOURCE NAME'\n",
                 quote(store.path().string()).c_str());
  } else {
    table.print();
  }
  return 0;
}

int run_log(const Arguments& arguments) {
  const std::vector<Version> log = arguments.store().log(arguments.first);
  if (as_json(arguments, log)) return 0;
  Table table("lllrl");
  table.heading({"VERSION", "ID", "CREATED", "ADDED", "TAGS"});
  for (const Version& version : log) {
    table.add({{version.ref(), Style::bold},
               version.id.substr(0, 12),
               time_text(version.created),
               size_text(version.bytes_added),
               {join(version.tags, ", "), Style::cyan}});
  }
  table.print();
  return 0;
}

int run_diff(const Arguments& arguments) {
  const DiffReport report =
      diff(arguments.open(arguments.first), arguments.open(arguments.second), arguments.sizes);
  // Order, ties and layout alone do not count: converting to another format may change them.
  const bool same = report.tensors.empty() && report.values.empty() && report.metadata.empty() &&
                    report.files.empty() && !report.graph_changed;
  if (as_json(arguments, report)) return same ? 0 : 1;
  if (same) {
    print(report.identical ? "identical"
                           : "the same contents; only order, ties, layout or leaf kinds differ");
    return 0;
  }
  Table table("llll");
  add_changes(table, "tensor", report.tensors, report.sizes);
  add_changes(table, "value", report.values);
  add_changes(table, "metadata", report.metadata);
  add_changes(table, "file", report.files);
  if (report.graph_changed) table.add({{"~", Style::yellow}, "graph", "", ""});
  table.print();
  return 1;
}

int run_du(const Arguments& arguments) {
  const UsageReport usage = arguments.store().usage();
  if (as_json(arguments, usage)) return 0;
  Table table("lrrrr");
  table.heading({"NAME", "VERSIONS", "LOGICAL", "HELD ALONE", "REMOVAL FREES"});
  for (const NameUsage& name : usage.names) {
    table.add({{name.name, Style::bold},
               count_text(name.versions),
               size_text(name.logical_bytes),
               size_text(name.exclusive_bytes),
               size_text(name.freeable_bytes)});
  }
  table.print();
  print(cat("\n", size_text(usage.logical_bytes), " logical, ", size_text(usage.stored_bytes), " stored",
            usage.dead_bytes > 0 ? cat(" (", size_text(usage.dead_bytes), " of it dead)") : "", ", ",
            size_text(usage.disk_bytes), " on disk"));
  return 0;
}

int run_verify(const Arguments& arguments) {
  const std::string& target = arguments.first;
  VerifyReport report;
  std::string caveat;
  if (target.empty()) {
    report = arguments.store().verify();
  } else if (!is_path(target)) {
    report = as_ref(target, [&] { return arguments.store().verify(target); });
  } else if (is_path(target + "/format") && is_path(target + "/refs")) {
    report = Store(target).verify();
  } else {
    try {
      const Model model = open_file(target);
      report = model.verify();
      if (model.format() != "mstore")
        caveat = cat("; ", model.format(), " has no hashes, so a changed value would not show");
    } catch (const CorruptError& error) {
      report.damaged.push_back({"", {}, error.what()});
    }
  }
  if (!as_json(arguments, report)) {
    for (const Damage& damage : report.damaged) {
      print(cat(styled("damaged", Style::red), damage.tensor.empty() ? "" : " " + quote(damage.tensor),
                damage.versions.empty() ? "" : " in ", join(damage.versions, ", "), ": ", damage.cause));
    }
    if (report.ok())
      print(cat(styled("ok", Style::green), ": ", size_text(report.checked_bytes), " checked", caveat));
  }
  return report.ok() ? 0 : 1;
}

int run_tag(const Arguments& arguments) {
  const Version version = arguments.store().tag(arguments.first, arguments.second);
  if (!as_json(arguments, version)) print(cat(version.name, ":", arguments.second, " is ", version.ref()));
  return 0;
}

int run_untag(const Arguments& arguments) {
  arguments.store().untag(arguments.first, arguments.second);
  if (arguments.json) print_json(Dict{{"name", arguments.first}, {"tag", arguments.second}});
  return 0;
}

int run_rm(const Arguments& arguments) {
  return report_removed(arguments, arguments.store().remove(arguments.first, arguments.all));
}

int run_prune(const Arguments& arguments) {
  return report_removed(arguments, arguments.store().prune(arguments.first, arguments.keep));
}

int run_gc(const Arguments& arguments) {
  const auto wait =
      std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::duration<double>(arguments.wait));
  const GcReport report = arguments.store().gc({arguments.dry_run, wait});
  if (as_json(arguments, report)) return 0;
  print(cat(arguments.dry_run ? "would free about " : "freed ", size_text(report.freed_bytes), " (",
            counted(report.removed_segments, "segment"), " removed, ", report.repacked_segments,
            " repacked)"));
  if (report.healed_chunks > 0)
    print(cat(arguments.dry_run ? "would heal " : "healed ", counted(report.healed_chunks, "damaged chunk")));
  if (report.dead_bytes > 0)
    print(cat(size_text(report.dead_bytes), " of dead bytes stay, in segments that are mostly alive"));
  return 0;
}

}  // namespace mstore::cli
