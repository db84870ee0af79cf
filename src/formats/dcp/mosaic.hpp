#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/io/input.hpp"

// A whole tensor from the pieces that ranks saved.
namespace mstore::dcp {

struct Piece {
  /// Like a whole's shape, these count 4-bit values in pairs, as torch does.
  Dims offsets;
  Value value;
};

/// A plain tensor, or the integers that hold the bits of a dtype that mstore lacks. Null for any other value.
const TensorView* elements_of(const Value& value);
/// The lengths of a tensor as torch gives them.
Dims torch_shape(const TensorView& tensor);

/// Joins the pieces of one model's tensors. It throws `Malformed` for a gap or an overlap.
class Joiner {
 public:
  explicit Joiner(const Inputs& inputs) : inputs_(inputs) {}

  /// Nothing is copied: a sole piece is used in place, and several are read as the whole is. Of pieces in one
  /// place, the first is taken.
  Value join(const std::string& name, const Dims& shape, std::vector<Piece> pieces);
  /// Notes whether a rank's copy of a value differs from the one that is taken.
  void compare(const std::string& name, const Value& taken, const Value& copy);
  void note_difference(const std::string& name) { disputed_.insert(name); }
  /// Warns of the differences.
  void report(const std::string& origin, std::string_view advice) const;

 private:
  bool may_read(const Value& value);
  void drop_copies(const std::string& name, std::vector<Piece>& pieces);

  const Inputs& inputs_;
  std::set<std::string> disputed_;
  /// How many more bytes may be compared, since a view can repeat its elements without end.
  std::optional<std::uint64_t> allowance_;
};

}  // namespace mstore::dcp
