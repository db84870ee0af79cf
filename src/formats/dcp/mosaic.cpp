#include "formats/dcp/mosaic.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>

#include "base/arithmetic.hpp"
#include "base/report.hpp"
#include "formats/io/refusal.hpp"
#include "tensor/backing.hpp"
#include "tensor/layout.hpp"

namespace mstore::dcp {
namespace {

/// A piece that has elements, and its place in the whole.
struct Tile {
  Tile(Dims place, TensorView values, const Dims& steps)
      : offsets(std::move(place)), sizes(torch_shape(values)), tensor(std::move(values)) {
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      first += offsets[axis] * steps[axis];
      end += (offsets[axis] + sizes[axis] - 1) * steps[axis];
    }
  }

  Dims offsets;
  Dims sizes;
  TensorView tensor;
  /// The span of the whole's elements, in C order, that its own lie in.
  std::int64_t first = 0;
  std::int64_t end = 1;
};

Dims index_at(std::int64_t element, const Dims& steps) {
  Dims index;
  for (const std::int64_t step : steps) {
    index.push_back(element / step);
    element %= step;
  }
  return index;
}

/// Each corner of a tile adds 1 or -1, so that the sum of those up to an element, on every axis, is the
/// number of tiles over it. The first corner that does not cancel is thus the first element not covered just
/// once.
void require_exact_cover(const std::string& name, const Dims& shape, const std::vector<Tile>& tiles) {
  constexpr std::size_t most_cut_axes = 6;
  const Dims steps = contiguous_strides(shape);
  std::map<std::int64_t, std::int64_t> excess = {{0, -1}};
  for (const Tile& tile : tiles) {
    std::vector<std::pair<std::int64_t, std::int64_t>> corners = {{tile.first, 1}};
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (tile.offsets[axis] + tile.sizes[axis] == shape[axis]) continue;
      if (corners.size() >> most_cut_axes != 0) {
        throw Unholdable(quote(name), " is cut along more than the limit of ", most_cut_axes,
                         " dimensions; merge it with torch's dcp_to_torch_save");
      }
      for (std::size_t i = 0, count = corners.size(); i < count; ++i)
        corners.emplace_back(corners[i].first + tile.sizes[axis] * steps[axis], -corners[i].second);
    }
    for (const auto& [element, sign] : corners) {
      if ((excess[element] += sign) == 0) excess.erase(element);
    }
  }
  if (excess.empty()) return;
  const auto [element, count] = *excess.begin();
  throw Malformed("the pieces of ", quote(name), ", of shape ", shape_text(shape),
                  count > 0 ? ", overlap at " : ", leave a gap at ", shape_text(index_at(element, steps)));
}

/// The elements that a tile has of any range of the whole are one range of its own, so each takes one read.
class Mosaic final : public DerivedInput {
 public:
  /// The tiles are in the order of their first elements.
  Mosaic(Dims shape, std::vector<Tile> tiles)
      : shape_(std::move(shape)),
        steps_(contiguous_strides(shape_)),
        tiles_(std::move(tiles)),
        element_size_(info(tiles_[0].tensor.dtype()).size()) {
    for (const Tile& tile : tiles_) reach_.push_back(std::max(tile.end, reach_.empty() ? 0 : reach_.back()));
  }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    const auto first = static_cast<std::int64_t>(offset) / element_size_;
    const std::int64_t end = first + std::ssize(out) / element_size_;
    std::vector<std::byte> scratch;
    for (auto tile = tiles_.begin() + (std::ranges::upper_bound(reach_, first) - reach_.begin());
         tile != tiles_.end() && tile->first < end; ++tile) {
      if (tile->end > first) place(*tile, first, end, out.data(), scratch);
    }
  }

  std::vector<const std::byte*> addresses() const override {
    std::vector<const std::byte*> all;
    for (const Tile& tile : tiles_)
      std::ranges::copy(addresses_in_input(tile.tensor), std::back_inserter(all));
    return all;
  }

 private:
  static constexpr std::int64_t scratch_bytes = 256 << 10;

  /// How many of the tile's elements come before this one of the whole.
  std::int64_t count_before(const Tile& tile, std::int64_t element) const {
    auto inner = static_cast<std::int64_t>(element_count(tile.sizes));
    if (element >= tile.end) return inner;
    std::int64_t count = 0;
    for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
      const std::int64_t index = element / steps_[axis] % shape_[axis] - tile.offsets[axis];
      inner /= tile.sizes[axis];
      count += std::clamp<std::int64_t>(index, 0, tile.sizes[axis]) * inner;
      if (index < 0 || index >= tile.sizes[axis]) break;
    }
    return count;
  }

  std::int64_t element_in_whole(const Tile& tile, std::int64_t own) const {
    std::int64_t element = tile.first;
    for (std::size_t axis = shape_.size(); axis-- > 0; own /= tile.sizes[axis])
      element += own % tile.sizes[axis] * steps_[axis];
    return element;
  }

  /// How many of the tile's elements lie side by side in the whole.
  std::int64_t run_of(const Tile& tile) const {
    std::int64_t run = 1;
    for (std::size_t axis = shape_.size(); axis-- > 0;) {
      run *= tile.sizes[axis];
      if (tile.sizes[axis] != shape_[axis]) break;
    }
    return run;
  }

  void place(const Tile& tile, std::int64_t first, std::int64_t end, std::byte* out,
             std::vector<std::byte>& scratch) const {
    const std::int64_t run = run_of(tile);
    const std::int64_t last = count_before(tile, end);
    const auto bytes = [&](std::int64_t count) { return static_cast<std::size_t>(count * element_size_); };
    const auto target = [&](std::int64_t own) { return out + bytes(element_in_whole(tile, own) - first); };
    // Short runs are not worth a call each, and still less a system call.
    const bool in_memory = !tile.tensor.reader() && backing_of(tile.tensor.buffer().owner) == nullptr;
    const bool is_long = bytes(run) >= (in_memory ? 512 : 32 << 10);
    for (std::int64_t own = count_before(tile, first); own < last;) {
      if (const std::int64_t count = std::min(last - own, run - own % run); is_long || own + count == last) {
        tile.tensor.read(bytes(own), {target(own), bytes(count)});
        own += count;
        continue;
      }
      const std::int64_t stop = std::min(last, own + scratch_bytes / element_size_);
      scratch.resize(std::max(scratch.size(), bytes(stop - own)));
      tile.tensor.read(bytes(own), std::span(scratch).first(bytes(stop - own)));
      for (const std::byte* from = scratch.data(); own < stop;) {
        const std::int64_t count = std::min(stop - own, run - own % run);
        std::memcpy(target(own), from, bytes(count));
        from += bytes(count);
        own += count;
      }
    }
  }

  Dims shape_;
  Dims steps_;
  std::vector<Tile> tiles_;
  std::int64_t element_size_;
  /// The furthest end of the tiles up to each.
  std::vector<std::int64_t> reach_;
};

bool lies_within(const Dims& offsets, const Dims& sizes, const Dims& shape) {
  bool within = offsets.size() == shape.size() && sizes.size() == shape.size();
  for (std::size_t axis = 0; within && axis < shape.size(); ++axis)
    within = offsets[axis] >= 0 && offsets[axis] <= shape[axis] - sizes[axis];
  return within;
}

TensorView whole_of(const std::string& name, const Dims& shape, const TensorView& sample,
                    std::vector<Tile> tiles) {
  Dims lengths = shape;
  if (info(sample.dtype()).packed()) lengths.back() *= 2;
  if (element_count(shape) == 0) return TensorView::zeros(sample.dtype(), lengths);
  require_exact_cover(name, shape, tiles);
  if (tiles.size() == 1 && tiles[0].tensor.contiguous()) return tiles[0].tensor;
  return TensorView::deferred(sample.dtype(), lengths, std::make_shared<Mosaic>(shape, std::move(tiles)));
}

}  // namespace

const TensorView* elements_of(const Value& value) {
  const auto* composite = value.get_if<Composite>();
  return composite != nullptr && composite->kind == "torch.view"
             ? composite->parts.find("values")->get_if<TensorView>()
             : value.get_if<TensorView>();
}

Dims torch_shape(const TensorView& tensor) {
  Dims shape = tensor.shape();
  if (!info(tensor.dtype()).packed()) return shape;
  if (info(tensor.dtype()).bits != 4 || shape.empty() || shape.back() % 2 != 0)
    throw Malformed("a piece is of ", info(tensor.dtype()).name, shape_text(shape),
                    ", which torch cannot hold");
  shape.back() /= 2;
  return shape;
}

Value Joiner::join(const std::string& name, const Dims& shape, std::vector<Piece> pieces) {
  drop_copies(name, pieces);
  Value whole = pieces.at(0).value;
  if (!std::ranges::all_of(pieces, [](const Piece& piece) { return elements_of(piece.value) != nullptr; })) {
    if (pieces.size() == 1) return whole;
    throw Malformed("the pieces of ", quote(name), " differ in kind");
  }
  const TensorView sample = *elements_of(whole);
  if (shape.size() != sample.rank() ||
      !checked_nbytes(info(sample.dtype()).packed() ? DType::uint16 : sample.dtype(), shape))
    throw Malformed(quote(name), " has the impossible shape ", shape_text(shape));
  const Dims steps = contiguous_strides(shape);
  std::vector<Tile> tiles;
  for (Piece& piece : pieces) {
    const TensorView& tensor = *elements_of(piece.value);
    if (tensor.size() == 0) continue;
    if (tensor.dtype() != sample.dtype() || piece.value.type_name() != whole.type_name())
      throw Malformed("the pieces of ", quote(name), " differ in dtype");
    if (!lies_within(piece.offsets, torch_shape(tensor), shape)) {
      throw Malformed("the piece of ", quote(name), " at ", shape_text(piece.offsets), ", of shape ",
                      shape_text(tensor.shape()), ", lies outside its shape ", shape_text(shape));
    }
    tiles.emplace_back(std::move(piece.offsets), tensor, steps);
  }
  TensorView joined = whole_of(name, shape, sample, std::move(tiles));
  joined.set_traits({.torch = sample.traits().torch});
  if (whole.get_if<Composite>() == nullptr) return joined;
  whole.as<Composite>().parts.set("values", std::move(joined));
  return whole;
}

void Joiner::drop_copies(const std::string& name, std::vector<Piece>& pieces) {
  std::ranges::stable_sort(pieces, {}, &Piece::offsets);
  std::vector<Piece> distinct;
  std::size_t first_here = 0;
  for (Piece& piece : pieces) {
    if (!distinct.empty() && distinct.back().offsets != piece.offsets) first_here = distinct.size();
    const TensorView* tensor = elements_of(piece.value);
    const TensorView* taken =
        first_here < distinct.size() ? elements_of(distinct[first_here].value) : nullptr;
    if (first_here < distinct.size() &&
        (tensor == nullptr || taken == nullptr || tensor->shape() == taken->shape())) {
      compare(name, distinct[first_here].value, piece.value);
    } else {
      distinct.push_back(std::move(piece));
    }
  }
  pieces = std::move(distinct);
}

bool Joiner::may_read(const Value& value) {
  if (!allowance_) {
    allowance_ = 64 << 20;
    for (const InputFile& input : inputs_.files()) *allowance_ += 4 * input.bytes().size();
  }
  std::uint64_t bytes = 0;
  for_each_tensor(value, [&](const TensorView& tensor) { add_saturating(bytes, tensor.nbytes()); });
  if (bytes > *allowance_) return false;
  *allowance_ -= bytes;
  return true;
}

void Joiner::compare(const std::string& name, const Value& taken, const Value& copy) {
  // Every rank may hold the whole model, and checksums spare reading it.
  const auto member_of = [&](const Value& value) -> const StoredMember* {
    const auto* tensor = value.get_if<TensorView>();
    if (tensor == nullptr || tensor->reader() || !tensor->contiguous()) return nullptr;
    const StoredMember* member = inputs_.member_at(tensor->data());
    return member != nullptr && member->bytes.size() == tensor->nbytes() ? member : nullptr;
  };
  const StoredMember* first = member_of(taken);
  const StoredMember* second = member_of(copy);
  const bool same =
      first != nullptr && second != nullptr
          ? first->crc == second->crc && taken.as<TensorView>().dtype() == copy.as<TensorView>().dtype()
          : may_read(copy) && taken == copy;
  if (!same) note_difference(name);
}

void Joiner::report(const std::string& origin, std::string_view advice) const {
  if (disputed_.empty()) return;
  report_warning(cat("beside ", quote(origin), ", ranks saved different values of ",
                     quote_some({disputed_.begin(), disputed_.end()}), "; ", advice));
}

}  // namespace mstore::dcp
