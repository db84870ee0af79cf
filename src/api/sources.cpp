#include "api/sources.hpp"

#include "api/part.hpp"
#include "arena/container.hpp"
#include "arena/model_file.hpp"
#include "base/text.hpp"
#include "base/threads.hpp"
#include "formats/folder/folder.hpp"
#include "formats/foreign_source.hpp"
#include "formats/mxnet/checkpoint.hpp"
#include "formats/registry.hpp"
#include "formats/zip/crc.hpp"
#include "tree/edit.hpp"

namespace mstore {
namespace {

/// A file cut short within its magic counts, so that it is reported as such.
bool starts_with_magic(const os::File& file, std::string_view expected) {
  std::string start(std::min<std::uint64_t>(file.status().size, expected.size()), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  return !start.empty() && expected.starts_with(start);
}

enum class Crcs : std::uint8_t { on_request, now };

Model open_any(const std::filesystem::path& path, Mode mode, const Globs& select, Crcs crcs,
               const ImportOptions& taking = {}) {
  const std::string origin = os::absolute(path);
  // A malformed setting must fail here, where nothing can take it for damage.
  threads_asked_for();
  Inputs inputs(mode == Mode::copy ? Reading::unmapped : Reading::mapped);
  Contents contents;
  if (os::status(origin).value_or(os::Status()).is_directory()) {
    if (is_store(origin))
      throw FormatError(
          cat(quote(origin), " is a store, not a model; open it as a store and name a model in it"));
    contents = read_folder(origin, select, taking, inputs);
  } else {
    os::File file = os::File::open(origin);
    if (!select.empty() && !matches_any(select, path.filename())) {
      throw ArgumentError(
          cat("select picks among the files of a folder, and ", quote(origin), " is one file"));
    }
    if (!taking.exclude.empty())
      throw ArgumentError(cat("exclude leaves out files of a folder, and ", quote(origin), " is one file"));
    if (starts_with_magic(file, magic::model_file))
      return ModelAccess::make(open_model_file(std::move(file), mode));
    contents = read_foreign(inputs.add(std::move(file)), inputs);
    mxnet::attach_symbol(origin, contents);
  }
  // Here, unlike in `part_of`, it leaves tensors that must be converted or inflated to be read as they are
  // saved.
  if (taking.subtree.empty()) set_members(contents.attachments.metadata, taking.metadata);
  if (crcs == Crcs::now) {
    const auto damage = zip::find_damage(inputs.members());
    if (!damage.empty()) throw CorruptError(damage.begin()->second);
  }
  return ModelAccess::make(make_foreign_source(std::move(inputs), std::move(contents), origin, mode));
}

}  // namespace

Model open_path(const std::filesystem::path& path, Mode mode) {
  return open_any(path, mode, {}, Crcs::on_request);
}

Model open_to_copy(const std::filesystem::path& path, const Globs& select, const ImportOptions& taking) {
  const Model whole = open_any(path, Mode::readonly, select, Crcs::now, taking);
  const bool has_metadata = taking.subtree.empty() && whole.format() != "mstore";
  return part_of(whole, taking.subtree, has_metadata ? Dict() : taking.metadata);
}

bool has_checksums(const Model& model) {
  return ModelAccess::source(model)->digests() || is_checksummed_foreign(*ModelAccess::source(model));
}

void require_sound(const Model& model, const Globs& select) {
  const VerifyReport report = model.verify(select);
  if (report.ok()) return;
  std::vector<std::string> names;
  for (const Damage& damage : report.damaged) names.push_back(damage.tensor);
  const std::string place = model.version() ? " of " + quote(model.version()->ref()) : "";
  throw CorruptError(cat("cannot read ", quote_some(names), place, ": ", report.damaged[0].cause));
}

bool is_store(const std::string& directory) {
  const std::optional<os::Status> marker = os::status(directory + "/format");
  return marker && marker->is_regular() &&
         starts_with_magic(os::File::open(directory + "/format"), magic::store);
}

std::vector<StorageData> storages_of(const Source& source) {
  std::vector<StorageData> storages;
  std::uint64_t chunks = 0;
  for (std::uint32_t i = 0; i < source.description().storages.size(); ++i) {
    if (source.description().storage(i).first_chunk() != chunks)
      source.description().damaged("its storages are out of order");
    chunks += chunk_count(storages.emplace_back(source.data(i)).size);
  }
  return storages;
}

std::vector<StorageData> describe(DescriptionBuilder& builder, const Value& tree) {
  std::vector<StorageData> storages = builder.set_root(tree);
  for (StorageData& file : builder.finish()) storages.push_back(std::move(file));
  return storages;
}

}  // namespace mstore
