#include "mstore/files.hpp"

#include <algorithm>

#include "api/part.hpp"
#include "api/sources.hpp"
#include "arena/model_file.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder/folder.hpp"
#include "formats/registry.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "os/url.hpp"

namespace mstore {
namespace {

std::vector<std::string> written_formats() {
  std::vector<std::string> names = {"mstore", "folder"};
  for (const Format& format : formats()) {
    if (format.write != nullptr) names.emplace_back(format.name);
  }
  return names;
}

std::string format_advice() {
  return cat("; give one of these as the format: ", join(written_formats(), ", "));
}

bool names_folder(const std::filesystem::path& destination) {
  return !destination.has_filename() || os::status(destination).value_or(os::Status()).is_directory();
}

std::string implied_format(const std::filesystem::path& destination) {
  if (names_folder(destination)) return "folder";
  const std::string extension = destination.extension();
  if (extension == ".mstore") return "mstore";
  if (const Format* format = format_for_extension(extension)) return std::string(format->name);
  // "llama-3.2-1b" is a folder's name, and "model.xyz" is not.
  if (extension.size() < 2 || std::isalpha(static_cast<unsigned char>(extension[1])) == 0) return "folder";
  std::vector<std::string> extensions = {".mstore"};
  for (const Format& format : formats()) {
    if (format.write != nullptr) extensions.emplace_back(format.extensions.front());
  }
  throw UnsupportedError(cat("mstore writes no format that ", quote(destination.string()), " suggests",
                             format_advice(), suggestion(extension, extensions)));
}

void refuse_foreign_name(const std::filesystem::path& path) {
  const Format* format = format_for_extension(path.extension().string());
  if (format == nullptr || format->write == nullptr || format->habitual_extensions) return;
  throw ArgumentError(cat("save_file writes mstore's own format, and ", quote(path.string()), " suggests ",
                          format->name, "; name it .mstore, and use convert for ", format->name));
}

void warn_graph_dropped(const std::string& format) {
  report_warning(cat(format == "folder" ? "a folder" : format,
                     " cannot hold the graph, so it is left out; export to .mstore or mxnet to keep it"));
}

std::vector<std::string> write_as(const std::string& name, const Model& model,
                                  const std::filesystem::path& destination) {
  const Source& source = *ModelAccess::source(model);
  std::string path = os::absolute(destination);
  // Writers read a little at a time.
  if (source.is_remote()) model.prefetch();
  if (name == "mstore") {
    write_model_file(path, source.description(), storages_of(source), true);
    return {path};
  }
  const Format* format = format_named(name);
  // Damage that got into a foreign file could never be found.
  if (source.digests() && !source.is_remote()) require_sound(model);

  std::vector<std::string> written;
  if (format == nullptr) {
    written = write_folder(model, path, FolderWeights::as_imported);
  } else if (name == "safetensors" && names_folder(destination)) {
    written = write_folder(model, path, FolderWeights::safetensors);
  } else {
    // An absolute path has lost the '/' that a prefix may end in.
    if (format->takes_prefix && !destination.has_filename()) path += '/';
    written = format->write(model, path);
  }
  if ((format == nullptr || !format->holds_graph) && !source.description().graph.empty())
    warn_graph_dropped(name);
  return written;
}

}  // namespace

void require_written_format(const std::string& name) {
  const Format* format = format_named(name);
  if (format == nullptr && name != "folder" && name != "mstore")
    throw ArgumentError(
        cat("there is no format ", quote(name), format_advice(), suggestion(name, written_formats())));
  if (format != nullptr && format->write == nullptr)
    throw UnsupportedError(cat("mstore does not write ", quote(name), format_advice()));
}

std::string save_file(const Value& tree, const std::filesystem::path& path, const Attachments& attachments,
                      bool durable) {
  os::refuse_url(path.native());
  refuse_foreign_name(path);
  DescriptionBuilder builder(attachments);
  const std::vector<StorageData> storages = describe(builder, tree);
  return write_model_file(os::absolute(path), builder.description(), storages, durable).hex();
}

void save_foreign(const Value& tree, const std::filesystem::path& path, const Attachments& attachments,
                  const std::string& format, bool has_metadata) {
  os::refuse_url(path.native());
  if (format != "safetensors")
    throw UnsupportedError(
        cat("a tree is saved as mstore or safetensors, not ", quote(format), "; save it, then convert"));
  safetensors::write_tensors(os::absolute(path), flatten_for(format, tree), attachments.metadata,
                             has_metadata);
  std::vector<std::string> files;
  for (const auto& file : attachments.files) files.push_back(file.first);
  warn_dropped(format, "attached files", files);
  if (attachments.graph) warn_graph_dropped(format);
}

Model open_file(const std::filesystem::path& path, const OpenOptions& options) {
  Model model = open_path(path, options.mode);
  if (options.verify) require_sound(model);
  return model;
}

Value load_file(const std::filesystem::path& path, const OpenOptions& options, const Globs& select,
                const std::string& subtree) {
  const Model model = open_path(path, options.mode);
  if (options.verify) require_sound(model, globs_within(model, subtree, select));
  return model.tree(select, subtree);
}

void check_export(const std::filesystem::path& destination, const std::string& format) {
  os::refuse_url(destination.native());
  require_written_format(format.empty() ? implied_format(destination) : format);
}

std::vector<std::filesystem::path> export_model(const Model& model, const std::filesystem::path& destination,
                                                const std::string& format, const std::string& subtree) {
  check_export(destination, format);
  const std::string chosen = format.empty() ? implied_format(destination) : format;
  const std::vector<std::string> written = write_as(chosen, part_of(model, subtree), destination);
  return {written.begin(), written.end()};
}

std::vector<std::filesystem::path> convert(const std::filesystem::path& source,
                                           const std::filesystem::path& destination,
                                           const std::string& format, const Globs& select,
                                           const ImportOptions& taking) {
  os::refuse_url(destination.native());
  return export_model(open_to_copy(source, select, taking), destination, format);
}

}  // namespace mstore
