#include <cstring>

#include "coding/deltas.hpp"

namespace mstore::coding {

bool write_sparse(const Job& job, const std::byte* elements, const std::byte* base, std::size_t most,
                  Search search, StreamWriter& writer) {
  // Each gap passes at least one element.
  std::byte* gaps = job.scratch.gaps.at_least(job.count);
  std::byte* residuals = job.scratch.residuals.at_least(job.size());
  const Changes changes = job.kernels.find_changes(elements, base, job.count, most, gaps, residuals);
  if (changes.count > most) return false;
  writer.number(changes.gaps);
  if (changes.gaps != 0) writer.stream({gaps, changes.gaps}, Search::nothing);
  writer.array(residuals, changes.count, job.element.width, job.kernels.split, search);
  return true;
}

bool read_sparse(const Job& job, StreamReader& reader, const std::byte* base, std::byte* elements) {
  const auto size = reader.number(job.count);
  if (!size) return false;
  std::byte* room = job.scratch.gaps.at_least(*size);
  const std::byte* gaps = *size != 0 ? reader.stream({room, *size}) : room;
  if (gaps == nullptr) return false;
  // Coded bytes may be mapped from a file that changes, and the gaps must stay as they were checked.
  if (gaps != room) std::memcpy(room, gaps, *size);
  const GapTotals totals = job.kernels.total_gaps(room, *size);
  if (totals.reach > job.count) return false;
  std::byte* residuals = job.scratch.residuals.at_least(totals.changes * job.element.width);
  if (!reader.array(residuals, totals.changes, job.element.width, job.kernels.join)) return false;

  if (base == nullptr) {
    std::memset(elements, 0, job.size());
  } else if (base != elements) {
    std::memcpy(elements, base, job.size());
  }
  job.kernels.apply_changes(room, *size, residuals, elements);
  return true;
}

}  // namespace mstore::coding
