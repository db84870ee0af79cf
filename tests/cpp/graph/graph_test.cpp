#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/digest.hpp"
#include "model/description.hpp"
#include "mstore/mstore.hpp"

namespace mstore {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Graph dense_with_cast() {
  return {{{.op = "FullyConnected", .name = "fc", .attrs = {{"no_bias", "True"}}, .inputs = {{3}, {2}}},
           {.name = "data"},
           {.name = "weight"},
           {.op = "amp_cast", .name = "cast", .attrs = {{"dtype", "float16"}}, .inputs = {{1}}}},
          {{0}},
          {{"mxnet_version", 10901}}};
}

std::vector<std::string> node_names(const Graph& graph) {
  std::vector<std::string> names;
  for (const GraphNode& node : graph.nodes()) names.push_back(node.name);
  return names;
}

class GraphFiles : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directory(folder); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  const std::filesystem::path folder = std::filesystem::temp_directory_path() / Digest::random().hex();
};

TEST(Graph, NumbersNodesDepthFirst) {
  EXPECT_THAT(node_names(dense_with_cast()), ElementsAre("data", "cast", "weight", "fc"));
  EXPECT_THAT(node_names(dense_with_cast().without_amp_cast()), ElementsAre("data", "weight", "fc"));
  EXPECT_EQ(Graph::from_json(dense_with_cast().to_json(false)), dense_with_cast());
}

TEST(Graph, NamesTheNodeInACycle) {
  const auto make = [] {
    return Graph({{.op = "relu", .name = "a", .inputs = {{1}}}, {.op = "relu", .name = "b", .inputs = {{0}}}},
                 {{1}});
  };
  EXPECT_THAT(make, ThrowsMessage<ArgumentError>(HasSubstr("node 1 ('b') depends on itself")));
}

TEST(Graph, LimitsTheNestingOfSubgraphs) {
  Graph graph = dense_with_cast();
  const auto nest = [&] { graph = Graph({{.op = "_foreach", .name = "loop", .subgraphs = {graph}}}, {{0}}); };
  for (std::size_t i = 0; i < limits::subgraph_depth; ++i) nest();
  EXPECT_EQ(Graph::from_json(graph.to_json()).nodes(), graph.nodes());
  EXPECT_THROW(nest(), UnsupportedError);
}

TEST(Graph, RefusesTablesThatEndEarlyOrRunOver) {
  GraphEncoder encoder;
  encoder.add(dense_with_cast());
  const Description sound{.graph = encoder.tables()};
  EXPECT_EQ(decode_graph(sound), dense_with_cast());

  Description cut = sound;
  cut.graph.text.remove_suffix(1);
  EXPECT_THROW(decode_graph(cut), CorruptError);
  cut = sound;
  cut.graph.entries = cut.graph.entries.first(2);
  EXPECT_THROW(decode_graph(cut), CorruptError);
  encoder.add(dense_with_cast());
  EXPECT_THROW(decode_graph({.graph = encoder.tables()}), CorruptError);
}

TEST_F(GraphFiles, ExportNamesWhatItWrote) {
  const Value tree = Dict{{"weight", TensorView::of<float>({1, 2}, {1, 2})}};
  save_file(tree, folder / "m.mstore", {.graph = dense_with_cast()});
  const Model model = open_file(folder / "m.mstore");
  const mxnet::ExportedPaths paths = mxnet::export_model(model, folder / "net", {.epoch = 12345});
  EXPECT_EQ(paths.symbol_path, folder / "net-symbol.json");
  EXPECT_EQ(paths.params_path, folder / "net-12345.params");

  const Model back = open_file(paths.params_path);
  EXPECT_EQ(Value(back["arg:weight"]), tree["weight"]);
  EXPECT_EQ(back.graph(), dense_with_cast().without_amp_cast());
  EXPECT_EQ(model.graph(), dense_with_cast());
}

}  // namespace
}  // namespace mstore
