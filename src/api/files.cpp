#include "mstore/files.hpp"

#include <algorithm>

#include "api/sources.hpp"
#include "arena/model_file.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/folder.hpp"
#include "formats/registry.hpp"
#include "formats/safetensors.hpp"

namespace mstore {
namespace {

[[noreturn]] void refuse_format(const std::string& cause) {
  std::vector<std::string> names = {"mstore", "folder"};
  for (const Format& format : formats()) {
    if (format.write != nullptr) names.emplace_back(format.name);
  }
  throw UnsupportedError(cat(cause, "; give one of these as the format: ", join(names, ", ")));
}

std::string implied_format(const std::filesystem::path& destination) {
  if (!destination.has_filename() || os::status(destination).value_or(os::Status()).is_directory())
    return "folder";
  const std::string extension = destination.extension();
  if (extension == ".mstore") return "mstore";
  for (const Format& format : formats()) {
    if (std::ranges::count(format.extensions, extension) > 0) return std::string(format.name);
  }
  // "llama-3.2-1b" is a folder's name, and "model.xyz" is not.
  if (extension.size() < 2 || std::isalpha(static_cast<unsigned char>(extension[1])) == 0) return "folder";
  refuse_format(cat("mstore writes no format that ", quote(destination.string()), " suggests"));
}

/// Gluon's and torch's users keep their habitual names, as `.params` and `.pt`, for any checkpoint.
void refuse_foreign_name(const std::filesystem::path& path) {
  const std::string extension = path.extension();
  for (const Format& format : formats()) {
    if (format.write == nullptr || format.name == "mxnet" ||
        std::ranges::count(format.extensions, extension) == 0)
      continue;
    throw ArgumentError(cat("save_file writes mstore's own format, and ", quote(path.string()), " suggests ",
                            format.name, "; name it .mstore, and use convert for ", format.name));
  }
}

void warn_graph_dropped(const std::string& format) {
  report_warning(cat(format == "folder" ? "a folder" : format,
                     " cannot hold the graph, so it is left out; export to .mstore or mxnet to keep it"));
}

std::vector<std::string> write_as(const std::string& format, const Model& model, const std::string& path) {
  const Source& source = *ModelAccess::source(model);
  if (format == "mstore") {
    write_model_file(path, source.description(), storages_of(source), true);
    return {path};
  }
  auto* write = format == "folder" ? write_folder : nullptr;
  for (const Format& candidate : formats()) {
    if (candidate.name == format) write = candidate.write;
  }
  if (write == nullptr) refuse_format(cat("mstore does not write ", quote(format)));
  // The other formats have no hashes, so damage that got into them could never be found.
  if (source.digests()) require_sound(model);
  std::vector<std::string> written = write(model, path);
  if (format != "mxnet" && !source.description().graph.empty()) warn_graph_dropped(format);
  return written;
}

}  // namespace

std::string save_file(const Value& tree, const std::filesystem::path& path, const Attachments& attachments,
                      bool durable) {
  refuse_foreign_name(path);
  DescriptionBuilder builder(attachments);
  const std::vector<StorageData> storages = describe(builder, tree);
  return write_model_file(os::absolute(path), builder.description(), storages, durable).hex();
}

void save_foreign(const Value& tree, const std::filesystem::path& path, const Attachments& attachments,
                  const std::string& format) {
  if (format != "safetensors")
    throw UnsupportedError(
        cat("a tree is saved as mstore or safetensors, not ", quote(format), "; save it, then convert"));
  safetensors::write_tensors(os::absolute(path), flatten_for(format, tree), attachments.metadata);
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

Value load_file(const std::filesystem::path& path, const OpenOptions& options, const Globs& select) {
  const Model model = open_path(path, options.mode);
  if (options.verify) require_sound(model, select);
  return model.tree(select);
}

std::vector<std::filesystem::path> export_model(const Model& model, const std::filesystem::path& destination,
                                                const std::string& format) {
  const std::string path = os::absolute(destination);
  const bool into_folder =
      !destination.has_filename() || os::status(path).value_or(os::Status()).is_directory();
  const std::string chosen = format.empty()                           ? implied_format(destination)
                             : format == "safetensors" && into_folder ? "folder"
                                                                      : format;
  // A prefix may end in '/', which an absolute path loses.
  const bool in_folder = chosen == "mxnet" && !destination.has_filename();
  const std::vector<std::string> written = write_as(chosen, model, in_folder ? path + "/" : path);
  return {written.begin(), written.end()};
}

std::vector<std::filesystem::path> convert(const std::filesystem::path& source,
                                           const std::filesystem::path& destination,
                                           const std::string& format, const Globs& select) {
  return export_model(open_path(source, Mode::readonly, select), destination, format);
}

}  // namespace mstore
