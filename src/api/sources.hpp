#pragma once

#include <filesystem>
#include <vector>

#include "model/description_builder.hpp"
#include "model/source.hpp"

namespace mstore {

/// A file, a shard index or a folder, of any format.
Model open_path(const std::filesystem::path& path, Mode mode);

/// As `open_path`, for an import or a conversion. It checks a zip's CRCs, since the copy would hide damage.
/// `select` picks files of a folder.
Model open_to_copy(const std::filesystem::path& path, const Globs& select, const ImportOptions& taking = {});

/// Whether `Model::verify` would notice a changed value.
bool has_checksums(const Model& model);

/// Writes a tree straight to a foreign file, with no model between. Only safetensors can be.
/// `has_metadata` records the metadata even if it is empty.
void save_foreign(const Value& tree, const std::filesystem::path& path, const Attachments& attachments,
                  const std::string& format, bool has_metadata = false);

/// Throws unless `export_model` writes a format of this name.
void require_written_format(const std::string& name);

/// Throws `CorruptError`, naming the damaged tensors, unless `Model::verify` finds none.
void require_sound(const Model& model, const Globs& select = {});

/// Throws what `export_model` would for this destination and format, whatever the model.
void check_export(const std::filesystem::path& destination, const std::string& format);

bool is_store(const std::string& directory);

std::vector<StorageData> storages_of(const Source& source);

/// Gives `builder` its tree and finishes it. Returns every storage.
std::vector<StorageData> describe(DescriptionBuilder& builder, const Value& tree);

}  // namespace mstore
