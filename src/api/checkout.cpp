#include "api/checkout.hpp"

#include "api/sources.hpp"
#include "base/text.hpp"
#include "formats/gguf/metadata.hpp"
#include "formats/onnx/onnx.hpp"
#include "formats/registry.hpp"
#include "mstore/files.hpp"
#include "store/checkouts.hpp"

namespace mstore {
namespace {

/// The tools that take GGUF and ONNX want the file itself.
std::string usual_format(const Model& model) {
  const std::vector<std::string> files = model.file_names();
  const Dict metadata = model.metadata();
  // Every GGUF model has the second key, and the first is recorded only where a type would not be guessed.
  const auto has = [&](std::string_view key) { return metadata.find(std::string(key)) != nullptr; };
  if (files.empty() && (has(gguf::types_key) || has("general.architecture"))) return "gguf";
  return files.size() == 1 && files[0] == onnx::skeleton_name ? "onnx" : "folder";
}

/// Some tools go by the extension.
std::string checkout_name(const std::string& format) {
  if (format == "folder") return "model";
  if (format == "mstore") return "model.mstore";
  const Format& foreign = *format_named(format);
  return cat(foreign.takes_prefix ? "model-0000" : "model", foreign.extensions.front());
}

}  // namespace

void check_options(const CheckoutOptions& options) {
  if (!options.format.empty()) require_written_format(options.format);
  if (options.cache_dir) os::absolute(*options.cache_dir);
}

std::string check_out(const Model& model, const StoreDirectory& store, const CheckoutOptions& options,
                      const std::function<void(std::uint64_t)>& make_room) {
  check_options(options);
  const std::string format = options.format.empty() ? usual_format(model) : options.format;
  const std::string name = checkout_name(format);
  const auto write = [&](const std::string& folder) {
    if (make_room && !options.cache_dir) make_room(model.sizes().logical_bytes);
    // An export to any other format checks this itself.
    if (format == "mstore") require_sound(model);
    const std::vector<std::filesystem::path> written = export_model(model, cat(folder, "/", name), format);
    return std::vector<std::string>(written.begin(), written.end());
  };
  const Checkouts checkouts(options.cache_dir ? os::absolute(*options.cache_dir) : store.checkouts(),
                            store.context());
  return cat(checkouts.obtain(Digest::parse(model.id()).value(), format, write), "/", name);
}

}  // namespace mstore
