#include "commands.hpp"

#include <algorithm>
#include <set>

#include "api/plain.hpp"
#include "api/quantize.hpp"
#include "api/sources.hpp"
#include "base/text.hpp"
#include "formats/io/input.hpp"
#include "formats/mxnet/checkpoint.hpp"
#include "mstore/files.hpp"
#include "targets.hpp"
#include "terminal.hpp"
#include "tree/edit.hpp"

namespace mstore::cli {
namespace {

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

std::pair<std::string, std::string> split_assignment(const std::string& text, const std::string& form) {
  const std::size_t split = text.find('=');
  if (split == std::string::npos) throw ArgumentError(cat(quote(text), " has no '='; write ", form));
  return {text.substr(0, split), text.substr(split + 1)};
}

std::string short_id(const Version& version) {
  return version.id.substr(0, 12);
}

void print_commit(const Version& version, std::uint64_t bytes_added) {
  print(cat(styled(version.ref(), Style::bold), "  ", short_id(version), "  ", size_text(bytes_added),
            " added"));
}

int report_commit(const Arguments& arguments, const Version& version) {
  if (!as_json(arguments, version)) print_commit(version, version.bytes_added);
  return fine;
}

int report_paths(const Arguments& arguments, const std::vector<std::filesystem::path>& written) {
  const std::vector<std::string> paths(written.begin(), written.end());
  if (as_json(arguments, paths)) return fine;
  for (const std::string& path : paths) print(printable(path));
  return fine;
}

/// For `export` and `convert`. Returns every path written.
std::vector<std::filesystem::path> write_out(const Arguments& arguments, const Model& model) {
  const std::string& out = arguments.second;
  if (out == "-") throw ArgumentError("a model is not written to standard output; name a file or a folder");
  if (!arguments.mxnet_options) return export_model(model, out, arguments.format);
  if (arguments.format.empty() ? !mxnet::symbol_path_for(out) : arguments.format != "mxnet")
    throw ArgumentError("MXNet's options need --format mxnet");
  const auto [symbol, params] =
      mxnet::export_model(model, out, mxnet::options_for(model, out, arguments.mxnet));
  if (!symbol) return {params};
  return {*symbol, params};
}

int report_quantized(const Arguments& arguments, const QuantizeReport& report) {
  if (as_json(arguments, report)) return fine;
  Table table("llrrrr");
  table.heading({"NAME", "SHAPE", "BEFORE", "AFTER", "MAX ERROR", "RELATIVE ERROR"});
  for (const QuantizedMatrix& matrix : report.quantized) {
    table.add({matrix.name, shape_text(matrix.shape), size_text(matrix.bytes_before),
               size_text(matrix.bytes_after), number_text(matrix.max_error),
               number_text(matrix.relative_error)});
  }
  if (!report.quantized.empty()) table.print();
  print(cat("quantised ", counted(report.quantized.size(), "tensor"), "; the model's tensors went from ",
            size_text(report.bytes_before), " to ", size_text(report.bytes_after), ", with a max error of ",
            number_text(report.max_error)));
  return report_paths(arguments, report.paths);
}

int report_removed(const Arguments& arguments, const std::vector<Version>& removed) {
  if (as_json(arguments, removed)) return fine;
  for (const Version& version : removed) print(cat("removed ", version.ref()));
  complain(removed.empty() ? "nothing to remove" : "run 'mstore gc' to free the bytes");
  return fine;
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

VerifyReport verify_file(const std::string& path) {
  try {
    const Model model = open_file(path);
    if (!has_checksums(model)) warn(cat(quote(path), " has no checksums, so a changed value would not show"));
    return model.verify();
  } catch (const CorruptError& error) {
    return {.damaged = {{"", {}, error.what()}}};
  }
}

VerifyReport verify_target(const Arguments& arguments, const std::string& target) {
  if (!means_path(arguments, target)) return as_ref(target, [&] { return arguments.store().verify(target); });
  return is_store(os::absolute(target)) ? Store(target).verify() : verify_file(target);
}

}  // namespace

int run_import(const Arguments& arguments) {
  return report_commit(arguments,
                       arguments.store().import_model(arguments.first, arguments.second, arguments.select,
                                                      commit_options(arguments)));
}

int run_derive(const Arguments& arguments) {
  Changes changes{.remove = arguments.deletions};
  if (arguments.tensors) {
    const Model source = open_target(arguments, *arguments.tensors);
    for (const std::string& name : source.names()) changes.tensors.append(name, source.get(name));
  }
  Dict metadata;
  for (const std::string& assignment : arguments.metadata) {
    const auto [key, value] = split_assignment(assignment, "--metadata KEY=TEXT");
    metadata.append(key, value);
  }
  set_members(changes.attachments.metadata, metadata);
  for (const std::string& assignment : arguments.files) {
    const auto [name, path] = split_assignment(assignment, "--file NAME=PATH");
    changes.attachments.files[name] = Bytes(InputFile(os::File::open(os::absolute(path))).bytes().copy());
  }
  if (arguments.graph) changes.attachments.graph = Graph::load(*arguments.graph);
  return report_commit(arguments, arguments.store().derive(arguments.first, arguments.name, changes,
                                                           commit_options(arguments)));
}

int run_export(const Arguments& arguments) {
  return report_paths(arguments, write_out(arguments, arguments.store().open(arguments.first)));
}

int run_convert(const Arguments& arguments) {
  const Model model = open_to_copy(arguments.first, arguments.select);
  if (!arguments.quantize) return report_paths(arguments, write_out(arguments, model));
  auto [quantized, report] = quantize_model(model, arguments.first);
  report.paths = write_out(arguments, quantized);
  return report_quantized(arguments, report);
}

int run_cp(const Arguments& arguments) {
  if (arguments.many.size() < 2)
    throw ArgumentError("cp takes one or more refs, then the other store's directory");
  const std::vector<Ref> refs(arguments.many.begin(), arguments.many.end() - 1);
  const Store other = other_store(arguments, arguments.many.back());
  const TransferReport report = arguments.store().copy_with_report(refs, other);
  std::set<std::string> unreported(report.moved_tags.begin(), report.moved_tags.end());
  List rows;
  for (std::size_t i = 0; i < report.versions.size(); ++i) {
    const Version& version = report.versions[i];
    std::vector<std::string> moved = version.tags;
    std::erase_if(moved,
                  [&](const std::string& tag) { return unreported.erase(cat(version.name, ":", tag)) == 0; });
    Dict& row = rows.items.emplace_back(plain(version)).as<Dict>();
    row.append("moved_bytes", report.moved_bytes_each[i]);
    row.append("moved_tags", plain(moved));
    if (arguments.json) continue;
    print_commit(version, report.moved_bytes_each[i]);
    for (const std::string& tag : moved)
      print(cat("moved the tag ", version.name, ":", tag, " to ", version.ref()));
  }
  if (arguments.json) {
    print_json(rows);
  } else {
    print(cat("sent ", size_text(report.moved_bytes), " to the store ", quote(other.path().string())));
  }
  return fine;
}

int run_ls(const Arguments& arguments) {
  const Store store = arguments.store_path ? existing_store(arguments) : arguments.store();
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
               short_id(log[0]),
               time_text(log[0].created),
               {join(tags, ", "), Style::cyan}});
    rows.items.push_back(plain(log[0]));
    rows.items.back().as<Dict>().append("versions", log.size());
  }
  if (arguments.json) {
    print_json(rows);
  } else if (rows.items.empty()) {
    complain(cat(quote(store.path().string()), " holds no models; add one with 'mstore import SOURCE NAME'"));
  } else {
    table.print();
  }
  return fine;
}

int run_log(const Arguments& arguments) {
  const std::vector<Version> log = arguments.store().log(arguments.first);
  if (as_json(arguments, log)) return fine;
  Table table("lllrl");
  table.heading({"VERSION", "ID", "CREATED", "ADDED", "TAGS"});
  for (const Version& version : log) {
    table.add({{version.ref(), Style::bold},
               short_id(version),
               time_text(version.created),
               size_text(version.bytes_added),
               {join(version.tags, ", "), Style::cyan}});
  }
  table.print();
  return fine;
}

int run_diff(const Arguments& arguments) {
  const DiffReport report = diff(open_target(arguments, arguments.first),
                                 open_target(arguments, arguments.second), arguments.sizes);
  if (as_json(arguments, report)) return report.same() ? fine : failed;
  if (report.same()) {
    print(report.identical ? "identical"
                           : "the same contents; only order, ties, layout or leaf kinds differ");
    return fine;
  }
  Table table("llll");
  add_changes(table, "tensor", report.tensors, report.sizes);
  add_changes(table, "value", report.values);
  add_changes(table, "metadata", report.metadata);
  add_changes(table, "file", report.files);
  if (report.graph_changed) table.add({{"~", Style::yellow}, "graph", "", ""});
  table.print();
  return failed;
}

int run_du(const Arguments& arguments) {
  const UsageReport usage = existing_store(arguments).usage();
  if (as_json(arguments, usage)) return fine;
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
  return fine;
}

int run_verify(const Arguments& arguments) {
  const VerifyReport report =
      arguments.target ? verify_target(arguments, *arguments.target) : arguments.store().verify();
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

int run_tag(const Arguments& arguments) {
  const Version version = arguments.store().tag(arguments.first, arguments.second);
  if (!as_json(arguments, version)) print(cat(version.name, ":", arguments.second, " is ", version.ref()));
  return fine;
}

int run_untag(const Arguments& arguments) {
  arguments.store().untag(arguments.first, arguments.second);
  if (arguments.json) print_json(Dict{{"name", arguments.first}, {"tag", arguments.second}});
  return fine;
}

int run_rm(const Arguments& arguments) {
  return report_removed(arguments, arguments.store().remove(arguments.first, arguments.all));
}

int run_prune(const Arguments& arguments) {
  return report_removed(arguments, arguments.store().prune(arguments.first, arguments.keep));
}

int run_gc(const Arguments& arguments) {
  GcOptions options{.dry_run = arguments.dry_run};
  if (arguments.wait_seconds) options.wait = std::chrono::seconds(*arguments.wait_seconds);
  const GcReport report = existing_store(arguments).gc(options);
  if (as_json(arguments, report)) return fine;
  print(cat(arguments.dry_run ? "would free about " : "freed ", size_text(report.freed_bytes), " (",
            counted(report.removed_segments, "segment"), " removed, ", report.repacked_segments,
            " repacked)"));
  if (report.healed_chunks > 0)
    print(cat(arguments.dry_run ? "would heal " : "healed ", counted(report.healed_chunks, "damaged chunk")));
  if (report.dead_bytes > 0)
    print(
        cat(size_text(report.dead_bytes), " that no version uses stay, in segments that were not repacked"));
  return fine;
}

}  // namespace mstore::cli
