#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>

#include "api/plain.hpp"
#include "base/arithmetic.hpp"
#include "base/globs.hpp"
#include "base/text.hpp"
#include "commands.hpp"
#include "folding.hpp"
#include "formats/gguf/blocks.hpp"
#include "formats/io/json.hpp"
#include "model/record_list.hpp"
#include "model/source.hpp"
#include "store/upkeep/usage.hpp"
#include "table.hpp"
#include "targets.hpp"
#include "tensor/layout.hpp"
#include "terminal.hpp"
#include "tree/names.hpp"

namespace mstore::cli {
namespace {

constexpr std::size_t most_rows = 200;

/// A filter is a glob, and also matches as plain text anywhere in a name.
Globs globs_of(const std::vector<std::string>& filters) {
  Globs globs = filters;
  for (const std::string& filter : filters) globs.push_back(glob_containing(filter));
  return globs;
}

std::string percent(double part) {
  return part > 0 && part < 0.005 ? "<1%"
                                  : cat(std::lround(part < 1 ? std::min(part, 0.99) * 100 : 100), "%");
}

std::string shortened(const std::string& text, std::size_t most) {
  if (text.size() <= most) return text;
  while ((text[most] & 0xc0) == 0x80 && most > 0) --most;
  return text.substr(0, most) + "...";
}

std::string histogram_text(const std::vector<std::uint64_t>& counts) {
  constexpr std::array bars = {" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const std::uint64_t highest = std::max<std::uint64_t>(std::ranges::max(counts), 1);
  std::string text;
  for (const std::uint64_t count : counts) text += bars.at(divide_up(count * 8, highest));
  return text;
}

std::string record_text(const RecordUse& use) {
  const std::string place = !use.first           ? "outside the tree"
                            : use.first->empty() ? "at the root"
                                                 : "at " + shortened(*use.first, 60);
  return cat(use.type, " ", place, use.count > 1 ? cat(" and ", count_text(use.count - 1), " more") : "");
}

/// Beside --remote, a path would leave that with no meaning.
Model open_inspected(const Arguments& arguments) {
  return arguments.remote ? open_ref(arguments, arguments.first) : open_target(arguments, arguments.first);
}

class Inspection {
 public:
  explicit Inspection(const Arguments& arguments)
      : arguments_(arguments),
        model_(open_inspected(arguments)),
        all_(model_.infos()),
        quantized_(gguf::quantized_tensors(ModelAccess::source(model_)->description())),
        sizes_(model_.sizes()),
        records_(list_records(model_)) {
    if (model_.version() && !arguments.remote)
      sharing_ = find_sharing(StoreDirectory(arguments.store().path()), *model_.version());
    if (const std::optional<Graph> graph = model_.graph()) graph_ = graph->summary(model_.names());
    const GlobSet filters(globs_of(arguments.filters));
    for (const TensorInfo& tensor : all_) {
      if (filters.empty() || filters.matches(tensor.name)) shown_.push_back(&tensor);
      if (!tensor.tied_to) add_saturating(parameters_, element_count(shape_of(tensor)));
    }
    // This fetches them together, where `stats` would wait for each in turn.
    if (arguments.remote && arguments.stats && !shown_.empty()) model_.tree(globs_of(arguments.filters));
  }

  void print_as_json() const {
    Dict report{{"format", model_.format()},           {"id", has_id() ? Value(model_.id()) : Value()},
                {"version", plain(model_.version())},  {"metadata", model_.metadata()},
                {"files", plain(model_.file_names())}, {"parameters", parameters_}};
    Value sizes = plain(sizes_);
    for (Member& size : sizes.as<Dict>().members) report.members.push_back(std::move(size));
    report.append("shared_bytes", sharing_.shared_bytes);
    report.append("shared_with", plain(sharing_.names));
    report.append("graph", plain(graph_));
    List records;
    for (const RecordUse& use : records_)
      records.items.emplace_back(Dict{{"type", use.type}, {"count", use.count}, {"first", plain(use.first)}});
    report.append("records", std::move(records));
    List tensors;
    for (const TensorInfo* tensor : shown_) {
      Dict& fields = tensors.items.emplace_back(plain(*tensor)).as<Dict>();
      const bool is_blocks = quantized_.contains(tensor->name);
      fields.append("ggml_type", is_blocks ? Value(type_of(*tensor)) : Value());
      fields.append("parameters", element_count(shape_of(*tensor)));
      fields.append("shared_fraction", shared_part(*tensor));
      if (arguments_.stats) fields.append("stats", plain(model_.stats(tensor->name)));
    }
    report.append("tensors", std::move(tensors));
    print_json(report);
  }

  void print_as_text() const {
    print(styled(printable(model_.version() ? model_.version()->ref() : arguments_.first), Style::bold));
    print_summary();
    print("");
    if (shown_.empty())
      return print(all_.empty() ? "no tensors" : cat("no tensor matches ", quote_some(arguments_.filters)));
    arguments_.stats ? print_stats() : print_tensors();
  }

 private:
  /// A foreign file's id would take reading all of it.
  bool has_id() const { return model_.format() == "mstore"; }
  double shared_part(const TensorInfo& tensor) const {
    return sharing_.storages.empty() ? 0 : sharing_.storages[tensor.storage];
  }

  /// These two give what a tensor of blocks stands for.
  std::string type_of(const TensorInfo& tensor) const {
    const auto found = quantized_.find(tensor.name);
    return found != quantized_.end() ? found->second.type : std::string(info(tensor.dtype).name);
  }
  const Dims& shape_of(const TensorInfo& tensor) const {
    const auto found = quantized_.find(tensor.name);
    return found != quantized_.end() ? found->second.shape : tensor.shape;
  }

  std::string dtypes_text() const {
    std::map<std::pair<DType, std::string>, double> counts;
    for (const TensorInfo& tensor : all_) {
      if (!tensor.tied_to)
        counts[{tensor.dtype, type_of(tensor)}] += static_cast<double>(element_count(shape_of(tensor)));
    }
    std::vector<std::pair<std::string, double>> ranked;
    for (const auto& [type, count] : counts) ranked.emplace_back(type.second, count);
    std::ranges::stable_sort(ranked, std::greater(), &decltype(ranked)::value_type::second);
    std::vector<std::string> parts;
    for (const auto& [type, count] : ranked) {
      const bool mixed = ranked.size() > 1 && parameters_ > 0;
      parts.push_back(cat(type, mixed ? " " + percent(count / static_cast<double>(parameters_)) : ""));
    }
    return join(parts, ", ");
  }

  std::string savings_text() const {
    std::vector<std::string> parts;
    for (const auto& [bytes, cause] : {std::pair{sizes_.saved_by_ties, "ties"},
                                       {sizes_.saved_by_views, "overlapping views"},
                                       {sizes_.saved_by_equal_chunks, "equal chunks"},
                                       {sizes_.saved_by_zeros, "zeros"}}) {
      if (bytes > 0) parts.push_back(cat(size_text(bytes), " by ", cause));
    }
    return join(parts, ", ");
  }

  std::string listed(std::vector<std::string> names) const {
    constexpr std::size_t most = 8;
    if (names.size() <= most || arguments_.all) return join(names, ", ");
    const std::size_t more = names.size() - most;
    names.resize(most);
    return cat(join(names, ", "), " and ", count_text(more), " more");
  }

  /// The commonest first.
  std::vector<std::string> operator_counts() const {
    std::vector<std::pair<std::string, std::uint64_t>> ranked(graph_->operators.begin(),
                                                              graph_->operators.end());
    std::ranges::stable_sort(ranked, std::greater(), &decltype(ranked)::value_type::second);
    std::vector<std::string> parts;
    for (const auto& [name, count] : ranked) parts.push_back(cat(count_text(count), " ", name));
    return parts;
  }

  void print_summary() const {
    Table table("ll");
    const auto row = [&](const std::string& label, const std::string& text) {
      if (!text.empty()) table.add({{"  " + label, Style::dim}, text});
    };
    row("format", model_.format());
    if (has_id()) row("id", model_.id());
    if (const std::optional<Version>& version = model_.version()) {
      row("created", time_text(version->created));
      row("tags", join(version->tags, ", "));
    }
    row("parameters", cat(count_text(parameters_), " in ", counted(all_.size(), "tensor")));
    row("dtypes", dtypes_text());
    row("size",
        cat(size_text(sizes_.logical_bytes), " logical, ", size_text(sizes_.stored_bytes), " stored"));
    row("saved", savings_text());
    if (sharing_.shared_bytes > 0)
      row("shared", cat(size_text(sharing_.shared_bytes), " with ", quote_some(sharing_.names)));

    if (graph_) {
      row("graph", cat(counted(graph_->nodes, "node"), ", ", counted(graph_->casts, "cast")));
      row("inputs", listed(graph_->inputs));
      row("outputs", listed(graph_->outputs));
      row("operators", listed(operator_counts()));
      row("custom", listed(graph_->custom_operators));
    }

    const auto rows = [&](const std::string& label, const std::vector<std::string>& lines) {
      const std::size_t most = arguments_.all ? lines.size() : 10;
      for (std::size_t i = 0; i < std::min(lines.size(), most); ++i) row(i == 0 ? label : "", lines[i]);
      if (lines.size() > most) row("", cat("and ", lines.size() - most, " more"));
    };
    std::vector<std::string> lines;
    for (const Member& member : model_.metadata().members) {
      const auto* text = member.value.get_if<std::string>();
      lines.push_back(
          cat(key_text(member.key), " = ",
              shortened(text != nullptr ? *text : to_json(member.value), arguments_.all ? 2000 : 80)));
    }
    rows("metadata", lines);
    lines.clear();
    for (const std::string& name : model_.file_names())
      lines.push_back(cat(name, " (", size_text(model_.file_size(name)), ")"));
    rows("files", lines);
    // All of them, so that a pickle cannot hide a call behind harmless ones.
    for (const RecordUse& use : records_) row(&use == records_.data() ? "records" : "", record_text(use));
    table.print();
  }

  std::string marks(const TensorInfo& tensor, std::map<std::uint32_t, std::size_t>& groups) const {
    std::vector<std::string> parts;
    if (tensor.tied_to) parts.push_back("tied to " + *tensor.tied_to);
    if (tensor.compacted)
      parts.push_back(
          cat("compacted #", groups.try_emplace(tensor.storage, groups.size() + 1).first->second));
    if (const double part = shared_part(tensor); part > 0)
      parts.push_back(part < 1 ? percent(part) + " shared" : "shared");
    return join(parts, ", ");
  }

  void print_tensors() const {
    std::map<std::uint32_t, std::size_t> groups;
    std::vector<std::string> notes;
    std::vector<Foldable> items;
    for (const TensorInfo* tensor : shown_) {
      notes.push_back(marks(*tensor, groups));
      items.push_back({tensor->name, cat(type_of(*tensor), shape_text(shape_of(*tensor)), notes.back(),
                                         arguments_.all ? cat(" ", items.size()) : "")});
    }
    const std::vector<Fold> folds = fold(items);
    const std::size_t rows = arguments_.all ? folds.size() : std::min(folds.size(), most_rows);
    Table table("lllrl");
    table.heading({"NAME", "DTYPE", "SHAPE", "SIZE"});
    for (const Fold& row : std::span(folds).first(rows)) {
      const TensorInfo& tensor = *shown_[row.members[0]];
      table.add({row.name,
                 type_of(tensor),
                 shape_text(shape_of(tensor)),
                 cat(row.members.size() > 1 ? cat(row.members.size(), " x ") : "", size_text(tensor.nbytes)),
                 {notes[row.members[0]], Style::cyan}});
    }
    table.print();
    if (rows < folds.size())
      print(cat("and ", count_text(folds.size() - rows), " more rows; use --all or --filter"));
  }

  void print_stats() const {
    Table table("lllrrrrrl");
    table.heading({"NAME", "DTYPE", "SHAPE", "MIN", "MAX", "MEAN", "NAN", "INF", "HISTOGRAM"});
    for (const TensorInfo* tensor : shown_) {
      const TensorStats stats = model_.stats(tensor->name);
      const auto alarm = [](std::uint64_t count) {
        return Table::Cell(count_text(count), count > 0 ? Style::red : Style::dim);
      };
      const auto number = [](double value) { return std::isnan(value) ? "-" : number_text(value); };
      table.add({tensor->name,
                 std::string(info(tensor->dtype).name),
                 shape_text(tensor->shape),
                 number(stats.min),
                 number(stats.max),
                 number(stats.mean),
                 alarm(stats.nans),
                 alarm(stats.infinities),
                 {histogram_text(stats.histogram), Style::cyan}});
    }
    table.print();
  }

  const Arguments& arguments_;
  Model model_;
  std::vector<TensorInfo> all_;
  std::map<std::string, gguf::Quantized> quantized_;
  std::vector<const TensorInfo*> shown_;
  Sizes sizes_;
  std::vector<RecordUse> records_;
  Sharing sharing_;
  std::optional<GraphSummary> graph_;
  std::uint64_t parameters_ = 0;
};

void print_dot(const Arguments& arguments) {
  if (arguments.json) throw ArgumentError("choose one of --dot and --json");
  const std::optional<Graph> graph = open_inspected(arguments).graph();
  if (!graph) throw NotFoundError(cat(quote(arguments.first), " has no graph to draw; leave out --dot"));
  std::fputs(graph->to_dot().c_str(), stdout);
}

}  // namespace

int run_inspect(const Arguments& arguments) {
  if (arguments.dot) {
    print_dot(arguments);
    return fine;
  }
  const Inspection inspection(arguments);
  arguments.json ? inspection.print_as_json() : inspection.print_as_text();
  return fine;
}

}  // namespace mstore::cli
