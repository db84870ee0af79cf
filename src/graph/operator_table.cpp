#include "graph/operator_table.hpp"

#include <algorithm>
#include <charconv>

#include "base/text.hpp"

namespace mstore::graph {
namespace {

bool one_of(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

bool flag_of(const GraphNode& node, const std::string& key, bool otherwise = false) {
  const std::string text = attribute_of(node, key);
  return text.empty() ? otherwise : one_of(text, {"True", "true", "TRUE", "1"});
}

}  // namespace

Signature builtin_signature(const GraphNode& node) {
  if (is_batch_norm(node)) return {{"data", "gamma", "beta", "moving_mean", "moving_var"}, 2};
  if (node.op == "IdentityAttachKLSparseReg") return {{"data", "moving_avg"}, 1};
  if (one_of(node.op, {"FullyConnected", "Convolution", "Deconvolution"})) {
    if (flag_of(node, "no_bias", node.op == "Deconvolution")) return {{"data", "weight"}};
    return {{"data", "weight", "bias"}};
  }
  if (node.op == "Embedding") return {{"data", "weight"}};
  if (node.op == "LeakyReLU")
    return attribute_of(node, "act_type") == "prelu" ? Signature{{"data", "gamma"}} : Signature{{"data"}};
  if (one_of(node.op, {"SoftmaxOutput", "LinearRegressionOutput", "LogisticRegressionOutput",
                       "MAERegressionOutput"})) {
    return {{"data", "label"}};
  }
  return {};
}

std::uint32_t builtin_outputs(const GraphNode& node) {
  if (node.op == "_contrib_BatchNormWithReLU") return 4;
  if (is_batch_norm(node) || one_of(node.op, {"LayerNorm", "_contrib_quantize_v2", "_contrib_requantize",
                                              "_contrib_quantized_concat"})) {
    return 3;
  }
  if (one_of(node.op, {"Dropout", "L2Normalization", "_contrib_box_nms"})) return 2;
  if (one_of(node.op, {"SliceChannel", "amp_multicast"})) {
    const std::string text = attribute_of(node, "num_outputs");
    std::uint32_t count = 1;
    std::from_chars(text.data(), text.data() + text.size(), count);
    return std::max(count, 1U);
  }
  if (node.op == "RNN" && flag_of(node, "state_outputs")) return attribute_of(node, "mode") == "lstm" ? 3 : 2;
  return 1;
}

bool is_batch_norm(const GraphNode& node) {
  return one_of(node.op, {"BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm",
                          "_contrib_BatchNormWithReLU"});
}

bool is_amp_cast(const GraphNode& node) {
  return one_of(node.op, {"amp_cast", "amp_multicast"});
}

std::string attribute_of(const GraphNode& node, const std::string& key) {
  const auto found = node.attrs.find(key);
  return found != node.attrs.end() ? found->second : "";
}

std::string node_text(std::size_t index, const GraphNode& node) {
  return cat("node ", index, " (", quote(node.name), ")");
}

std::string variable_name(const std::string& tensor) {
  return tensor.starts_with("arg:") || tensor.starts_with("aux:") ? tensor.substr(4) : tensor;
}

}  // namespace mstore::graph
