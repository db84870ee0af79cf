// The commands that bring a model in or write one out.

#include <algorithm>

#include "api/part.hpp"
#include "api/quantize.hpp"
#include "api/sources.hpp"
#include "commands.hpp"
#include "formats/io/input.hpp"
#include "formats/mxnet/checkpoint.hpp"
#include "mstore/cache.hpp"
#include "mstore/files.hpp"
#include "reporting.hpp"
#include "table.hpp"
#include "targets.hpp"

namespace mstore::cli {
namespace {

CommitOptions commit_options(const Arguments& arguments) {
  return {arguments.tags, expectation(arguments, arguments.store()), arguments.direct};
}

std::pair<std::string, std::string> split_assignment(const std::string& text, const std::string& form) {
  const std::size_t split = text.find('=');
  if (split == std::string::npos) throw ArgumentError(cat(quote(text), " has no '='; write ", form));
  return {text.substr(0, split), text.substr(split + 1)};
}

Dict given_metadata(const Arguments& arguments) {
  Dict metadata;
  for (const std::string& assignment : arguments.metadata) {
    auto [key, value] = split_assignment(assignment, "--metadata KEY=TEXT");
    metadata.set(std::move(key), std::move(value));
  }
  return metadata;
}

ImportOptions import_options(const Arguments& arguments) {
  return {arguments.exclude, arguments.subtree, given_metadata(arguments)};
}

int report_commit(const Arguments& arguments, const Version& version) {
  if (!as_json(arguments, version)) print_version(version, version.bytes_added, "added");
  return fine;
}

int report_paths(const Arguments& arguments, const std::vector<std::filesystem::path>& written) {
  const std::vector<std::string> paths(written.begin(), written.end());
  if (as_json(arguments, paths)) return fine;
  for (const std::string& path : paths) print(printable(path));
  return fine;
}

const std::string& destination(const Arguments& arguments) {
  if (arguments.second == "-")
    throw ArgumentError("a model is not written to standard output; name a file or a folder");
  return arguments.second;
}

/// For `export` and `convert`. Returns every path written.
std::vector<std::filesystem::path> write_out(const Arguments& arguments, const Model& model) {
  const std::string& out = destination(arguments);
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

}  // namespace

int run_import(const Arguments& arguments) {
  return report_commit(arguments,
                       arguments.store().import_model(arguments.first, arguments.second, arguments.select,
                                                      commit_options(arguments), import_options(arguments)));
}

int run_derive(const Arguments& arguments) {
  Changes changes{.remove = arguments.deletions};
  if (arguments.tensors) {
    const Model source = open_target(arguments, *arguments.tensors);
    for (const std::string& name : source.names()) changes.tensors.append(name, source.get(name));
  }
  changes.attachments.metadata = given_metadata(arguments);
  for (const std::string& assignment : arguments.files) {
    const auto [name, path] = split_assignment(assignment, "--file NAME=PATH");
    changes.attachments.files[name] = Bytes(InputFile(os::File::open(os::absolute(path))).bytes().copy());
  }
  if (arguments.graph) changes.attachments.graph = Graph::load(*arguments.graph);
  return report_commit(arguments, arguments.store().derive(arguments.first, arguments.name, changes,
                                                           commit_options(arguments)));
}

int run_export(const Arguments& arguments) {
  const std::vector<std::filesystem::path> written = in_place(arguments, [&](const auto& place) {
    if (arguments.mxnet_options)
      return write_out(arguments, part_of(place.open(arguments.first), arguments.subtree));
    // A remote's own export need not hold the model in memory.
    return place.export_model(arguments.first, destination(arguments), arguments.format, arguments.subtree);
  });
  return report_paths(arguments, written);
}

int run_checkout(const Arguments& arguments) {
  const CheckoutOptions options{arguments.format, arguments.cache_dir};
  const std::string path = arguments.remote
                               ? Cache(remote_at(*arguments.remote)).checkout(arguments.first, options)
                               : arguments.store().checkout(arguments.first, options);
  if (arguments.json) {
    print_json(Dict{{"path", path}});
  } else {
    // Escaped, it would name nothing.
    print_bytes(path + "\n");
  }
  return fine;
}

int run_convert(const Arguments& arguments) {
  const Model model = open_to_copy(arguments.first, arguments.select, import_options(arguments));
  if (!arguments.quantize) return report_paths(arguments, write_out(arguments, model));
  auto [quantized, report] = quantize_model(model, arguments.first);
  report.paths = write_out(arguments, quantized);
  return report_quantized(arguments, report);
}

int run_cat(const Arguments& arguments) {
  const Model model = open_ref(arguments, arguments.first);
  if (const std::vector<std::string> names = model.file_names();
      std::ranges::count(names, arguments.second) == 0) {
    throw NotFoundError(cat(quote(arguments.first), " has no attached file ", quote(arguments.second),
                            "; it has ", names.empty() ? "none" : quote_some(names)));
  }
  const Bytes file = model.file(arguments.second);
  if (!arguments.json) {
    print_bytes(file.view());
    return fine;
  }
  const std::string text(file.view());
  const bool is_text = is_utf8(text);
  print_json(Dict{{"version", plain(model.version())},
                  {"name", arguments.second},
                  {"nbytes", text.size()},
                  {"text", is_text ? Value(text) : Value()},
                  {"hex", is_text ? Value() : Value(file)}});
  return fine;
}

}  // namespace mstore::cli
