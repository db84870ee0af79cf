// Usage: mlp STORE REF INPUT...
// Runs a multilayer perceptron over mapped weights: layers/N/weight and layers/N/bias, with ReLU between.

#include <algorithm>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include <mstore/mstore.hpp>

namespace {

std::vector<float> linear(const mstore::TensorView& weight, const mstore::TensorView& bias,
                          const std::vector<float>& input) {
  if (bias.rank() != 1 || weight.shape() != mstore::Dims{bias.shape()[0], std::ssize(input)})
    throw std::invalid_argument("a layer does not take " + std::to_string(input.size()) + " inputs");
  // These follow strides, so a transposed weight needs no copy.
  const auto weights = weight.elements<const float>();
  const auto biases = bias.elements<const float>();
  std::vector<float> output(bias.size());
  for (std::size_t row = 0; row < output.size(); ++row) {
    output[row] = biases(row);
    for (std::size_t column = 0; column < input.size(); ++column)
      output[row] += weights(row, column) * input[column];
  }
  return output;
}

std::vector<float> forward(const mstore::Model& model, std::vector<float> values) {
  const auto name = [](int layer, const char* part) {
    return "layers/" + std::to_string(layer) + "/" + part;
  };
  for (int layer = 0;; ++layer) {
    const mstore::TensorView weight = model[name(layer, "weight")];
    values = linear(weight, model[name(layer, "bias")], values);
    if (!model.contains(name(layer + 1, "weight"))) return values;
    for (float& value : values) value = std::max(value, 0.0F);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) {
    std::cerr << "usage: mlp STORE REF INPUT...\n";
    return 2;
  }
  std::vector<float> input;
  for (int i = 3; i < argc; ++i) input.push_back(std::stof(argv[i]));
  for (const float value : forward(mstore::Store(argv[1]).open(argv[2]), input)) std::cout << value << '\n';
} catch (const std::exception& error) {
  std::cerr << "mlp: " << error.what() << '\n';
  return 1;
}
