#include "api/quantize.hpp"

#include <algorithm>

#include "api/plain.hpp"
#include "api/sources.hpp"
#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "formats/foreign_source.hpp"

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
    report.matrices = quantize_matrices(contents.tree);
  } catch (const ArgumentError& error) {
    throw UnsupportedError(cat(quote(origin), ": ", error.what()));
  }
  for (const QuantizedMatrix& matrix : report.matrices)
    report.max_error = std::max(report.max_error, matrix.max_error);

  const Model quantized =
      ModelAccess::make(make_foreign_source({}, std::move(contents), origin, Mode::readonly));
  report.bytes_after = untied_bytes(quantized);
  return {quantized, std::move(report)};
}

Value plain(const QuantizedMatrix& matrix) {
  return Dict{{"name", matrix.name},
              {"shape", plain(matrix.shape)},
              {"bytes_before", matrix.bytes_before},
              {"bytes_after", matrix.bytes_after},
              {"max_error", matrix.max_error},
              {"relative_error", matrix.relative_error}};
}

Value plain(const QuantizeReport& report) {
  return Dict{{"bytes_before", report.bytes_before},
              {"bytes_after", report.bytes_after},
              {"max_error", report.max_error},
              {"quantized", plain(report.matrices)}};
}

}  // namespace mstore
