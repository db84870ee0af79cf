#include <algorithm>

#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/io/json.hpp"
#include "formats/io/output.hpp"
#include "formats/mxnet/symbol.hpp"
#include "graph/upgrade.hpp"

namespace mstore::mxnet {
namespace {

class SymbolWriter {
 public:
  std::string out;
  bool unreadable_escape = false;

  void put(const Graph& scope) {
    std::vector<std::uint64_t> variables;
    std::vector<std::uint64_t> totals = {0};
    for (const GraphNode& node : scope.nodes()) {
      if (node.is_variable()) variables.push_back(totals.size() - 1);
      totals.push_back(totals.back() + node.outputs);
    }
    open('{', true);
    member("nodes", scope.nodes());
    member("arg_nodes", variables);
    // It is optional, and a guessed count would be believed by the next load.
    if (std::ranges::adjacent_find(totals) == totals.end()) member("node_row_ptr", totals);
    member("heads", scope.heads());
    if (!scope.attrs().empty()) member("attrs", scope.attrs());
    close('}');
  }

 private:
  struct Level {
    /// One line for each item.
    bool tall;
    bool empty = true;
  };

  void put(const GraphNode& node) {
    open('{', true);
    member("op", node.op);
    member("name", node.name);
    if (!node.attrs.empty()) member("attrs", node.attrs);
    member("inputs", node.inputs);
    if (!node.control_deps.empty()) member("control_deps", node.control_deps);
    if (!node.subgraphs.empty()) member("subgraphs", node.subgraphs);
    close('}');
  }

  void put(const GraphEntry& entry) {
    out += cat("[", entry.node, ", ", entry.output, ", ", entry.version, "]");
  }
  void put(std::integral auto number) { append_to(out, number); }

  void put(const std::string& text) {
    unreadable_escape |= std::ranges::any_of(
        text, [](unsigned char c) { return c < ' ' && c != '\n' && c != '\r' && c != '\t'; });
    out += json_string(text);
  }

  void put(const GraphAttribute& attribute) {
    constexpr std::array tags = {"int", "str", "list_int", "list_str"};
    open('[', false);
    out += cat("\"", tags.at(attribute.index()), "\", ");
    std::visit([&](const auto& value) { put(value); }, attribute);
    close(']');
  }

  template <typename T>
  void put(const std::vector<T>& items) {
    open('[', items.size() > 10 || !std::is_trivially_copyable_v<T>);
    for (const T& item : items) {
      next_item();
      put(item);
    }
    close(']');
  }

  template <typename T>
  void put(const std::map<std::string, T>& items) {
    open('{', items.size() > 1);
    for (const auto& [key, value] : items) member(key, value);
    close('}');
  }

  template <typename T>
  void member(const std::string& key, const T& value) {
    next_item();
    put(key);
    out += ": ";
    put(value);
  }

  void open(char bracket, bool tall) {
    out += bracket;
    levels_.push_back({tall});
  }
  void next_item() {
    if (!std::exchange(levels_.back().empty, false)) out += ", ";
    new_line();
  }
  void close(char bracket) {
    const Level closed = levels_.back();
    levels_.pop_back();
    if (closed.tall && !closed.empty) new_line();
    out += bracket;
  }
  void new_line() {
    if (levels_.empty() || levels_.back().tall) out.append("\n").append(2 * levels_.size(), ' ');
  }

  std::vector<Level> levels_;
};

}  // namespace

Graph graph_to_write(const Graph& graph, bool remove_amp_cast) {
  const Graph upgraded = graph::resume_upgrade(graph);
  return remove_amp_cast ? upgraded.without_amp_cast() : upgraded;
}

std::string symbol_text(const Graph& graph) {
  SymbolWriter writer;
  writer.put(graph);
  if (writer.unreadable_escape)
    report_warning("the graph's text has control characters, whose JSON escapes MXNet cannot read");
  return std::move(writer.out);
}

}  // namespace mstore::mxnet

std::string mstore::Graph::to_json(bool remove_amp_cast) const {
  return mxnet::symbol_text(mxnet::graph_to_write(*this, remove_amp_cast));
}

void mstore::Graph::save(const std::filesystem::path& path, bool remove_amp_cast) const {
  const std::string text = to_json(remove_amp_cast);
  OutputFile out(os::absolute(path));
  out.write(text);
  out.publish();
}
