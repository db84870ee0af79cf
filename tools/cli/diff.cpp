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
  std::size_t others = report.graph_changed ? 1 : 0;
  for (const NameChanges* changes : {&report.values, &report.metadata, &report.files})
    others += changes->added.size() + changes->removed.size() + changes->changed.size();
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
  Differences differences(!arguments.all && !arguments.sizes);
  differences.add("tensor", report.tensors, report.sizes);
  differences.add("value", report.values);
  differences.add("metadata", report.metadata);
  differences.add("file", report.files);
  if (report.graph_changed) differences.add_graph();
  differences.print();
  // With a row for each name, a pipe gets nothing else, so that its lines can be counted.
  if (differences.has_folded() || output_columns()) {
    print("");
    print_wrapped(sum_of_changes(report, a, b));
  }
  return failed;
}

}  // namespace mstore::cli
