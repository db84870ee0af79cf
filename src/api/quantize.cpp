#include "api/quantize.hpp"

#include <algorithm>

#include "api/sources.hpp"
#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "formats/foreign_source.hpp"
#include "mstore/files.hpp"
#include "transform/rowwise.hpp"

namespace mstore {
namespace {

std::uint64_t untied_bytes(const Model& model) {
  std::uint64_t total = 0;
  for (const TensorInfo& tensor : model.infos()) add_saturating(total, tensor.tied_to ? 0 : tensor.nbytes);
  return total;
}

}  // namespace

std::pair<Model, QuantizeReport> quantize_model(const Model& original, const std::string& origin) {
  // The result gets hashes of its own, which would hide any damage to the original.
  if (ModelAccess::source(original)->digests()) require_sound(original);
  QuantizeReport report{.bytes_before = untied_bytes(original)};
  Contents contents{original.format(), original.tree(), original.attachments()};
  try {
    report.quantized = quantize_matrices(contents.tree);
  } catch (const ArgumentError& error) {
    throw UnsupportedError(cat(quote(origin), ": ", error.what()));
  }
  for (const QuantizedMatrix& matrix : report.quantized)
    report.max_error = std::max(report.max_error, matrix.max_error);

  const Model quantized =
      ModelAccess::make(make_foreign_source(Inputs(), std::move(contents), origin, Mode::readonly));
  report.bytes_after = untied_bytes(quantized);
  return {quantized, std::move(report)};
}

QuantizeReport convert_quantized(const std::filesystem::path& source,
                                 const std::filesystem::path& destination, const std::string& format,
                                 const Globs& select, const ImportOptions& taking) {
  auto [quantized, report] = quantize_model(open_to_copy(source, select, taking), source);
  report.paths = export_model(quantized, destination, format);
  return report;
}

}  // namespace mstore
