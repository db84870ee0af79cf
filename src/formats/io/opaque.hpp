#pragma once

#include <string>
#include <vector>

#include "base/report.hpp"
#include "base/text.hpp"
#include "mstore/error.hpp"
#include "mstore/value.hpp"

// A tensor of a type that mstore does not know is kept as its bytes, so that it does not hide the others.
namespace mstore {

inline Value opaque_tensor(std::string_view kind, const Buffer& bytes, Value type, const Dims& shape) {
  return Composite{std::string(kind),
                   {{"bytes", TensorView(bytes, 0, DType::uint8, {static_cast<std::int64_t>(bytes.size)})}},
                   {{"type", std::move(type)}, {"shape", List{{shape.begin(), shape.end()}}}}};
}

/// Warns of `names`, or refuses the file if they are all that it has. `cause` is the first one's.
inline void report_opaque(const std::string& path, const std::string& cause,
                          const std::vector<std::string>& names, std::size_t tensors) {
  if (names.empty()) return;
  if (names.size() == tensors) throw UnsupportedError(cat("cannot read ", quote(path), ": ", cause));
  report_warning(cat("in ", quote(path), ", ", cause, "; kept as bytes: ", quote_some(names)));
}

}  // namespace mstore
