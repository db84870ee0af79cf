// The command that compares two models.

#include <algorithm>
#include <set>

#include "base/arithmetic.hpp"
#include "commands.hpp"
#include "folding.hpp"
#include "reporting.hpp"
#include "table.hpp"
#include "targets.hpp"

namespace mstore::cli {
namespace {

/// A pipe gets a row for each name, as scripts expect, unless there are more than fill a screen.
constexpr std::size_t most_unfolded_in_pipe = 24;

std::size_t count_of(const NameChanges& changes) {
  return changes.added.size() + changes.removed.size() + changes.changed.size();
}

std::size_t count_besides_tensors(const DiffReport& report) {
  return count_of(report.values) + count_of(report.metadata) + count_of(report.files) +
         (report.graph_changed ? 1 : 0);
}

class Differences {
 public:
  explicit Differences(bool folding) : folding_(folding) {}

  void add(const std::string& kind, const NameChanges& changes, const std::vector<ChangeSize>& sizes = {}) {
    add_rows({"+", Style::green}, kind, changes.added);
    add_rows({"-", Style::red}, kind, changes.removed);
    add_rows({"~", Style::yellow}, kind, changes.changed, sizes);
  }
  void add_graph() { table_.add({{"~", Style::yellow}, "graph", "", ""}); }

  bool has_folded() const { return has_folded_; }
  void print() const { table_.print(); }

 private:
  /// `sizes` follows the order of `names`, and may leave some out.
  void add_rows(const Table::Cell& sign, const std::string& kind, const std::vector<std::string>& names,
                const std::vector<ChangeSize>& sizes = {}) {
    std::vector<Foldable> items;
    for (const std::string& name : names) items.push_back({name, folding_ ? "" : cat(items.size())});
    auto size = sizes.begin();
    for (const Fold& row : fold(items)) {
      std::string detail;
      if (row.members.size() > 1) {
        detail = cat(count_text(row.members.size()), " names");
        has_folded_ = true;
      } else if (size != sizes.end() && size->name == row.name) {
        detail =
            cat(count_text(size->changed_elements), " of ", count_text(size->elements), " elements, max ",
                number_text(size->max_abs), ", relative ", number_text(size->relative));
        ++size;
      }
      table_.add({sign, kind, row.name, detail});
    }
  }

  const bool folding_;
  bool has_folded_ = false;
  Table table_{"llll"};
};

/// "2 tensors (8 B)".
std::string tensors_text(const Model& model, const std::vector<std::string>& names) {
  const std::set<std::string> wanted(names.begin(), names.end());
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : model.infos()) {
    if (wanted.contains(tensor.name)) add_saturating(bytes, tensor.nbytes);
  }
  return cat(counted(names.size(), "tensor"), " (", size_text(bytes), ")");
}

std::string sum_of_changes(const DiffReport& report, const Model& a, const Model& b) {
  const NameChanges& tensors = report.tensors;
  std::vector<std::string> parts;
  if (!tensors.changed.empty()) parts.push_back(tensors_text(b, tensors.changed) + " changed");
  if (!tensors.added.empty()) parts.push_back(tensors_text(b, tensors.added) + " added");
  if (!tensors.removed.empty()) parts.push_back(tensors_text(a, tensors.removed) + " removed");
  const std::size_t same = b.size() - std::min(b.size(), tensors.changed.size() + tensors.added.size());
  parts.push_back(counted(same, "tensor") + " the same");
  const std::size_t others = count_besides_tensors(report);
  if (others > 0) parts.push_back(counted(others, "other difference"));
  return join(parts, ", ");
}

}  // namespace

int run_diff(const Arguments& arguments) {
  const Model a = open_target(arguments, arguments.first);
  const Model b = open_target(arguments, arguments.second);
  const DiffReport report = diff(a, b, arguments.sizes);
  if (as_json(arguments, report)) return report.same() ? fine : failed;
  if (report.same()) {
    print(report.identical ? "identical"
                           : "the same contents; only order, ties, layout or leaf kinds differ");
    return fine;
  }
  const bool is_long = count_of(report.tensors) + count_besides_tensors(report) > most_unfolded_in_pipe;
  Differences differences(!arguments.all && !arguments.sizes && (output_columns() || is_long));
  differences.add("tensor", report.tensors, report.sizes);
  differences.add("value", report.values);
  differences.add("metadata", report.metadata);
  differences.add("file", report.files);
  if (report.graph_changed) differences.add_graph();
  differences.print();
  if (output_columns()) {
    print("");
    print_wrapped(sum_of_changes(report, a, b));
  } else if (differences.has_folded()) {
    warn("names that differ only in a number share a row; for a row each, add --all");
  }
  return failed;
}

}  // namespace mstore::cli
