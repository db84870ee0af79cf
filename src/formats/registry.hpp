#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/io/input.hpp"

namespace mstore {

struct Format {
  std::string_view name;
  /// For choosing among a folder's files, and a format to write. What is read is known by its content.
  std::vector<std::string_view> extensions;
  bool (*recognise)(Stretch bytes);
  /// May open further files.
  Contents (*read)(const InputFile& input, Inputs& inputs);
  /// Returns every path written. Null if the format is only read.
  std::vector<std::string> (*write)(const Model& model, const std::string& path) = nullptr;
  bool holds_graph = false;
  /// `write` may be given the start of its files' names, which may end in '/'.
  bool takes_prefix = false;
  /// Its users give its extensions to checkpoints of any format, so they imply none.
  bool habitual_extensions = false;
};

/// The foreign formats, in the order in which a folder's weights are preferred.
std::span<const Format> formats();

/// Null if there is none.
const Format* format_named(std::string_view name);
const Format* format_for_extension(std::string_view extension);

/// Null if no format recognises these bytes.
const Format* format_of(Stretch bytes);

/// Reads a file of any foreign format, or a shard index. Otherwise it says what the file really is.
Contents read_foreign(const InputFile& input, Inputs& inputs);

/// As `read_foreign`, where an index could name itself.
Contents read_shard(const InputFile& input, Inputs& inputs);

}  // namespace mstore
