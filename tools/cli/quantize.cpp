#include <algorithm>

#include "api/plain.hpp"
#include "api/sources.hpp"
#include "base/text.hpp"
#include "commands.hpp"
#include "formats/foreign_source.hpp"
#include "mstore/files.hpp"
#include "terminal.hpp"
#include "transform/rowwise.hpp"

namespace mstore::cli {
namespace {

struct QuantizeReport {
  std::vector<std::string> paths;
  std::vector<QuantizedMatrix> matrices;
  std::uint64_t bytes_before = 0;
  std::uint64_t bytes_after = 0;
  double max_error = 0;
};

std::uint64_t distinct_bytes(const Model& model) {
  std::uint64_t total = 0;
  for (const TensorInfo& tensor : model.infos()) add_saturating(total, tensor.tied_to ? 0 : tensor.nbytes);
  return total;
}

Value quantize_json(const QuantizeReport& report) {
  List matrices;
  for (const QuantizedMatrix& matrix : report.matrices) {
    matrices.items.emplace_back(Dict{{"name", matrix.name},
                                     {"shape", plain(matrix.shape)},
                                     {"bytes_before", matrix.bytes_before},
                                     {"bytes_after", matrix.bytes_after},
                                     {"max_error", matrix.max_error},
                                     {"relative_error", matrix.relative_error}});
  }
  return Dict{{"paths", plain(report.paths)},
              {"bytes_before", report.bytes_before},
              {"bytes_after", report.bytes_after},
              {"max_error", report.max_error},
              {"quantized", std::move(matrices)}};
}

void print_quantized(const QuantizeReport& report) {
  Table table("llrrrr");
  table.heading({"tensor", "shape", "before", "after", "max error", "relative error"});
  for (const QuantizedMatrix& matrix : report.matrices) {
    table.add({matrix.name, shape_text(matrix.shape), size_text(matrix.bytes_before),
               size_text(matrix.bytes_after), number_text(matrix.max_error),
               number_text(matrix.relative_error)});
  }
  if (!report.matrices.empty()) table.print();
  print(cat("quantised ", counted(report.matrices.size(), "tensor"), "; the model's tensors went from ",
            size_text(report.bytes_before), " to ", size_text(report.bytes_after), ", with a max error of ",
            number_text(report.max_error)));
  for (const std::string& path : report.paths) print(printable(path));
}

}  // namespace

int run_quantize(const Arguments& arguments) {
  const Model original = open_path(arguments.first, Mode::readonly, arguments.select);
  // The result gets hashes of its own, which would hide any damage to the original.
  if (ModelAccess::source(original)->digests()) require_sound(original);
  QuantizeReport report{.bytes_before = distinct_bytes(original)};
  Contents contents{original.format(), original.tree(), original.attachments()};
  try {
    report.matrices = quantize_matrices(contents.tree);
  } catch (const ArgumentError& error) {
    throw UnsupportedError(cat(quote(arguments.first), ": ", error.what()));
  }
  for (const QuantizedMatrix& matrix : report.matrices)
    report.max_error = std::max(report.max_error, matrix.max_error);

  const Model quantized =
      ModelAccess::make(make_foreign_source({}, std::move(contents), arguments.first, Mode::readonly));
  report.bytes_after = distinct_bytes(quantized);
  for (const auto& path : export_model(quantized, arguments.second, arguments.format))
    report.paths.push_back(path);
  arguments.json ? print_json(quantize_json(report)) : print_quantized(report);
  return 0;
}

}  // namespace mstore::cli
