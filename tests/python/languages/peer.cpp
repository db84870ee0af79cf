// Usage: peer write STORE NAME, or peer read STORE NAME. See test_languages.py.

#include <complex>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include <mstore/mstore.hpp>

namespace {

using mstore::DType;
using mstore::TensorView;

template <typename T>
TensorView counting() {
  std::vector<T> values;
  for (const unsigned char value : {0, 1, 2, 3, 4, 5}) values.push_back(static_cast<T>(value));
  return TensorView::of(values, {2, 3});
}

template <typename... T>
void add_counting(std::map<std::string, mstore::Value>& tree) {
  ((tree[std::string(info(mstore::dtype_of<T>()).name)] = counting<T>()), ...);
}

mstore::Dict sample() {
  std::map<std::string, mstore::Value> tree;
  add_counting<std::int8_t, std::uint8_t, std::int16_t, std::uint16_t, std::int32_t, std::uint32_t,
               std::int64_t, std::uint64_t, float, double, std::complex<float>, std::complex<double>>(tree);
  for (const mstore::DTypeInfo& type : mstore::dtypes()) {
    if (type.packed() || tree.contains(std::string(type.name))) continue;
    const TensorView bits = type.dtype == DType::boolean
                                ? TensorView::of<std::uint8_t>({0, 1, 0, 1, 0, 1}, {6})
                            : type.bits == 16 ? counting<std::uint16_t>()
                                              : counting<std::uint8_t>();
    tree[std::string(type.name)] = TensorView(bits.buffer(), 0, type.dtype, {2, 3});
  }
  const TensorView base = tree["float32"].as<TensorView>();
  tree["tied"] = base;
  tree["turned"] = TensorView(base.buffer(), 0, DType::float32, {3, 2}, {1, 3});
  tree["row"] = TensorView(base.buffer(), 12, DType::float32, {3});
  tree["é"] = mstore::List{{1, 2.5, "ü", true, mstore::Value(), mstore::Bytes("\xff")}};
  mstore::Dict sorted;
  for (const auto& [name, value] : tree) sorted.append(name, value);
  return sorted;
}

void print(const mstore::Model& model) {
  for (const std::string& name : model.names()) {
    const TensorView tensor = model[name];
    std::vector<std::byte> bytes(tensor.nbytes());
    tensor.read(0, bytes);
    std::cout << name << ' ' << info(tensor.dtype()).name << ' ';
    for (const std::int64_t length : tensor.shape()) std::cout << length << ',';
    for (const std::byte byte : bytes) std::cout << ' ' << std::to_integer<int>(byte);
    std::cout << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const mstore::Store store(argv[2]);
  if (std::string(argv[1]) == "write") {
    store.save(argv[3], sample());
  } else {
    print(store.open(argv[3]));
    store.save("again", store.load(argv[3]));
  }
}
