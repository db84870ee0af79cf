#include "api/plain.hpp"

namespace mstore {

Value plain(const Version& version) {
  const std::chrono::duration<double> created = version.created.time_since_epoch();
  return Dict{{"ref", version.ref()},
              {"name", version.name},
              {"number", version.number},
              {"id", version.id},
              {"tags", plain(version.tags)},
              {"created", created.count()},
              {"bytes_added", version.bytes_added}};
}

Value plain(const TensorInfo& tensor) {
  return Dict{{"name", tensor.name},
              {"dtype", std::string(info(tensor.dtype).name)},
              {"shape", plain(tensor.shape)},
              {"strides", plain(tensor.strides)},
              {"nbytes", tensor.nbytes},
              {"storage", tensor.storage},
              {"offset", tensor.offset},
              {"tied_to", plain(tensor.tied_to)},
              {"compacted", tensor.compacted},
              {"framework", tensor.traits.torch ? "torch" : "numpy"},
              {"parameter", tensor.traits.parameter},
              {"requires_grad", tensor.traits.requires_grad}};
}

Value plain(const TensorStats& stats) {
  return Dict{{"min", stats.min},
              {"max", stats.max},
              {"mean", stats.mean},
              {"nans", stats.nans},
              {"infinities", stats.infinities},
              {"histogram", plain(stats.histogram)}};
}

Value plain(const Sizes& sizes) {
  return Dict{{"logical_bytes", sizes.logical_bytes},
              {"stored_bytes", sizes.stored_bytes},
              {"saved_by_ties", sizes.saved_by_ties},
              {"saved_by_views", sizes.saved_by_views},
              {"saved_by_equal_chunks", sizes.saved_by_equal_chunks},
              {"saved_by_zeros", sizes.saved_by_zeros}};
}

Value plain(const Damage& damage) {
  return Dict{{"tensor", damage.tensor}, {"versions", plain(damage.versions)}, {"cause", damage.cause}};
}

Value plain(const VerifyReport& report) {
  return Dict{
      {"ok", report.ok()}, {"damaged", plain(report.damaged)}, {"checked_bytes", report.checked_bytes}};
}

Value plain(const NameChanges& changes) {
  return Dict{{"added", plain(changes.added)},
              {"removed", plain(changes.removed)},
              {"changed", plain(changes.changed)}};
}

Value plain(const ChangeSize& size) {
  return Dict{{"name", size.name},
              {"changed_elements", size.changed_elements},
              {"elements", size.elements},
              {"max_abs", size.max_abs},
              {"relative", size.relative}};
}

Value plain(const DiffReport& report) {
  Dict fields = plain(report.tensors).as<Dict>();
  fields.append("values", plain(report.values));
  fields.append("metadata", plain(report.metadata));
  fields.append("files", plain(report.files));
  fields.append("graph_changed", report.graph_changed);
  fields.append("sizes", plain(report.sizes));
  fields.append("same", report.same());
  fields.append("identical", report.identical);
  return fields;
}

Value plain(const NameUsage& usage) {
  return Dict{{"name", usage.name},
              {"versions", usage.versions},
              {"logical_bytes", usage.logical_bytes},
              {"exclusive_bytes", usage.exclusive_bytes},
              {"freeable_bytes", usage.freeable_bytes}};
}

Value plain(const UsageReport& report) {
  return Dict{{"logical_bytes", report.logical_bytes}, {"stored_bytes", report.stored_bytes},
              {"dead_bytes", report.dead_bytes},       {"disk_bytes", report.disk_bytes},
              {"names", plain(report.names)},          {"checkout_bytes", report.checkout_bytes}};
}

Value plain(const RemoteUsageReport& report) {
  Dict fields = plain(static_cast<const UsageReport&>(report)).as<Dict>();
  fields.append("raw_bytes", report.raw_bytes);
  fields.append("coded_bytes", report.coded_bytes);
  return fields;
}

Value plain(const GcReport& report) {
  return Dict{{"freed_bytes", report.freed_bytes},
              {"dead_bytes", report.dead_bytes},
              {"removed_segments", report.removed_segments},
              {"repacked_segments", report.repacked_segments},
              {"healed_chunks", report.healed_chunks}};
}

Value plain(const TransferReport& report) {
  return Dict{{"versions", plain(report.versions)},
              {"moved_bytes", report.moved_bytes},
              {"moved_bytes_each", plain(report.moved_bytes_each)},
              {"logical_bytes", report.logical_bytes},
              {"moved_tags", plain(report.moved_tags)},
              {"requests", report.requests},
              {"raw_bytes", report.raw_bytes},
              {"bases", plain(report.bases)}};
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
              {"quantized", plain(report.quantized)},
              {"paths", plain(std::vector<std::string>(report.paths.begin(), report.paths.end()))}};
}

Value plain(const GraphSummary& summary) {
  return Dict{{"nodes", summary.nodes},
              {"inputs", plain(summary.inputs)},
              {"outputs", plain(summary.outputs)},
              {"operators", plain(summary.operators)},
              {"casts", summary.casts},
              {"custom_operators", plain(summary.custom_operators)}};
}

}  // namespace mstore
