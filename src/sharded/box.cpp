#include "sharded/box.hpp"

#include "base/arithmetic.hpp"
#include "base/text.hpp"

namespace mstore::sharded {

Dims Box::numbers_for(const std::string& name, DType dtype, DimsView whole, DimsView offsets,
                      DimsView lengths) {
  const auto refuse = [&](const char* cause) {
    throw ArgumentError(cat("the shard of ", quote(name), " with shape ", shape_text(lengths), " at ",
                            shape_text(offsets), " of ", shape_text(whole), " ", cause));
  };
  const std::optional<std::uint64_t> bytes = checked_nbytes(dtype, whole);
  if (!bytes) refuse("is of a tensor that is past the limits");
  if (offsets.size() != whole.size() || lengths.size() != whole.size()) refuse("has the wrong dimensions");
  // Libraries disagree on where an empty shard lies.
  const bool is_empty = std::ranges::count(lengths, 0) > 0;
  for (std::size_t i = 0; i < whole.size() && !is_empty; ++i) {
    if (offsets[i] < 0 || lengths[i] < 0 || offsets[i] > whole[i] - lengths[i]) refuse("lies outside it");
  }

  const std::int64_t bits = info(dtype).bits;
  const auto size = static_cast<std::int64_t>(*bytes);
  if (whole.empty() || whole.back() * bits % 8 != 0) {
    if (!is_empty && !std::ranges::equal(whole, lengths)) refuse("does not fill whole bytes");
    return {size, 0, is_empty ? 0 : size};
  }
  Dims numbers(whole.begin(), whole.end());
  numbers.back() = numbers.back() * bits / 8;
  for (const DimsView part : {offsets, lengths}) {
    numbers.insert(numbers.end(), part.begin(), part.end());
    if (is_empty) numbers.back() = 0;
    if (numbers.back() * bits % 8 != 0) refuse("does not fill whole bytes");
    numbers.back() = numbers.back() * bits / 8;
  }
  return numbers;
}

std::uint64_t Box::position(std::uint64_t own) const {
  auto rest = static_cast<std::int64_t>(own);
  std::int64_t position = 0;
  std::int64_t step = 1;
  for (std::size_t i = whole_.size(); i-- > 0;) {
    position += (offsets_[i] + rest % lengths_[i]) * step;
    rest /= lengths_[i];
    step *= whole_[i];
  }
  return static_cast<std::uint64_t>(position);
}

std::uint64_t Box::before(std::uint64_t position) const {
  auto rest = static_cast<std::int64_t>(position);
  auto step = static_cast<std::int64_t>(element_count(whole_));
  auto own_step = static_cast<std::int64_t>(size());
  std::int64_t count = 0;
  for (std::size_t i = 0; i < whole_.size() && own_step > 0; ++i) {
    step /= whole_[i];
    own_step /= lengths_[i];
    const std::int64_t index = rest / step - offsets_[i];
    count += std::clamp<std::int64_t>(index, 0, lengths_[i]) * own_step;
    if (index < 0 || index >= lengths_[i]) break;
    rest %= step;
  }
  return static_cast<std::uint64_t>(count);
}

std::uint64_t Box::run_length() const {
  std::size_t first = whole_.size() - 1;
  while (first > 0 && lengths_[first] == whole_[first]) --first;
  return element_count(lengths_.subspan(first));
}

}  // namespace mstore::sharded
