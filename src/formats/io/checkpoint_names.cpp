#include "formats/io/checkpoint_names.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "base/arithmetic.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/io/json.hpp"
#include "tensor/layout.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

/// A strided view of a tensor's elements in C order, for a tensor that does not lie so in memory.
class ViewOfElements final : public ByteReader {
 public:
  ViewOfElements(TensorView whole, std::uint64_t start, Dims shape, Dims strides)
      : whole_(std::move(whole)), start_(start), shape_(std::move(shape)), strides_(std::move(strides)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    if (is_contiguous(shape_, strides_)) return whole_.read(start_ + offset, out);
    const std::lock_guard lock(mutex_);
    if (reached_.empty()) {
      const Extent extent = checked_extent(whole_.dtype(), shape_, strides_).value_or(Extent());
      reached_.resize(static_cast<std::size_t>(extent.high));
      whole_.read(start_, reached_);
    }
    const TensorView view = TensorView::borrow(reached_.data(), whole_.dtype(), shape_, strides_);
    view.read(offset, out);
    if (offset + out.size() == view.nbytes()) reached_ = std::vector<std::byte>();
  }

 private:
  TensorView whole_;
  std::uint64_t start_;
  Dims shape_;
  Dims strides_;
  mutable std::mutex mutex_;
  /// The bytes that the view reaches, from the first read until that of its end.
  mutable std::vector<std::byte> reached_;
};

/// Each of its `rows` is a row of every part in turn.
class JoinedParts final : public ByteReader {
 public:
  JoinedParts(std::vector<TensorView> parts, std::uint64_t rows) : parts_(std::move(parts)) {
    for (const TensorView& part : parts_) starts_.push_back(starts_.back() + part.nbytes() / rows);
  }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const std::uint64_t row = offset / starts_.back();
      const std::uint64_t column = offset % starts_.back();
      const auto part =
          static_cast<std::size_t>(std::ranges::upper_bound(starts_, column) - starts_.begin()) - 1;
      const std::uint64_t length = std::min<std::uint64_t>(out.size(), starts_[part + 1] - column);
      parts_[part].read(row * (starts_[part + 1] - starts_[part]) + column - starts_[part],
                        out.first(length));
      offset += length;
      out = out.subspan(length);
    }
  }

 private:
  std::vector<TensorView> parts_;
  std::vector<std::uint64_t> starts_ = {0};
};

/// A malformed recipe throws `ArgumentError` or `NotFoundError`.
class CheckpointRecipe {
 public:
  CheckpointRecipe(const Value& recipe, const Dict& stored) : recipe_(recipe), stored_(stored) {
    for (const Member& member : stored.members)
      tensors_[key_text(member.key)] = member.value.get_if<TensorView>();
  }

  Dict follow() {
    std::set<std::string> left_out = needless();
    std::map<std::string, std::string> renamed;
    Dict built;
    if (const std::vector<std::string> unfit = take_sources(); unfit.empty()) {
      for (const auto& source : sources_) left_out.insert(source.first);
      for (const Member& member : section("renamed"))
        renamed[key_text(member.key)] = member.value.as<std::string>();
      for (const Member& member : section("built")) built.append(member.key, build(member.value));
    } else {
      report_warning(cat(quote_some(unfit),
                         " changed since the model was saved, so tensors keep their stored ",
                         "names; load it and use save_pretrained to get the checkpoint's"));
    }

    Dict result;
    for (const Member& member : stored_.members) {
      const std::string name = key_text(member.key);
      if (renamed.contains(name)) {
        result.append(renamed[name], member.value);
      } else if (!left_out.contains(name)) {
        result.append(member.key, member.value);
      }
    }
    std::ranges::move(built.members, std::back_inserter(result.members));
    return result;
  }

 private:
  /// A recipe that asks for more than this many times its sources' bytes is refused.
  static constexpr std::uint64_t most_growth = 4096;

  const std::vector<Member>& section(const char* name) const { return recipe_[name].as<Dict>().members; }

  const TensorView* tensor(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? nullptr : found->second;
  }

  static std::uint64_t natural(const Value& number) {
    if (number.as<std::int64_t>() < 0) throw ArgumentError("a number is negative");
    return static_cast<std::uint64_t>(number.as<std::int64_t>());
  }

  static Dims dims(const Value& list) {
    Dims numbers;
    for (const Value& item : list.as<List>().items)
      numbers.push_back(static_cast<std::int64_t>(natural(item)));
    return numbers;
  }

  std::set<std::string> needless() const {
    std::set<std::string> names;
    for (const Value& name : recipe_["omitted"].as<List>().items) names.insert(name.as<std::string>());
    for (const Member& tie : section("tied")) {
      const TensorView* alias = tensor(key_text(tie.key));
      const TensorView* kept = tensor(tie.value.as<std::string>());
      // A derived version may have parted them.
      if (alias != nullptr && kept != nullptr && alias->data() == kept->data() &&
          alias->reader() == kept->reader() && alias->dtype() == kept->dtype() &&
          alias->shape() == kept->shape() && alias->strides() == kept->strides())
        names.insert(key_text(tie.key));
    }
    return names;
  }

  /// Gives the names of those that are no longer as the recipe knew them.
  std::vector<std::string> take_sources() {
    std::vector<std::string> unfit;
    for (const Member& member : section("shapes")) {
      const std::string name = key_text(member.key);
      const TensorView* source = tensor(name);
      if (source == nullptr || source->shape() != dims(member.value) ||
          source->nbytes() != source->size() * info(source->dtype()).size()) {
        unfit.push_back(name);
      } else {
        sources_.emplace(name, *source);
        add_saturating(source_bytes_, source->nbytes());
      }
    }
    return unfit;
  }

  TensorView build(const Value& step) {
    if (const auto* name = step.get_if<std::string>()) {
      if (!sources_.contains(*name)) throw NotFoundError(cat("it gives no shape for ", quote(*name)));
      return sources_.at(*name);
    }
    TensorView made = step.as<Dict>().find("join") != nullptr ? join_of(step) : view_of(step);
    add_saturating(made_bytes_, made.nbytes());
    if (made.nbytes() > source_bytes_ || made_bytes_ / most_growth > source_bytes_)
      throw ArgumentError("it makes far more bytes than the model has");
    return made;
  }

  TensorView view_of(const Value& step) {
    const TensorView whole = build(step["view"]);
    const DType dtype = whole.dtype();
    const Dims shape = dims(step["shape"]);
    const Dims strides = dims(step["strides"]);
    const std::uint64_t first = natural(step["offset"]);
    const std::uint64_t start = first * info(dtype).size();
    if (shape.size() != strides.size() || !checked_nbytes(dtype, shape) || first > whole.size() ||
        !view_fits(dtype, shape, strides, start, whole.nbytes()))
      throw ArgumentError("a view leaves its tensor");
    if (whole.contiguous() && !whole.reader())
      return like(whole, TensorView(whole.buffer(), whole.offset() + start, dtype, shape, strides));
    return like(whole, TensorView::deferred(dtype, shape,
                                            std::make_shared<ViewOfElements>(whole, start, shape, strides)));
  }

  TensorView join_of(const Value& step) {
    std::vector<TensorView> parts;
    for (const Value& part : step["join"].as<List>().items) parts.push_back(build(part));
    const std::uint64_t dim = natural(step["dim"]);
    if (parts.empty() || dim >= parts.front().rank()) throw ArgumentError("a join lacks its dimension");
    const TensorView first = parts.front();
    Dims shape = first.shape();
    std::uint64_t length = 0;
    for (const TensorView& part : parts) {
      if (part.rank() == shape.size()) shape[dim] = part.shape()[dim];
      if (part.shape() != shape || part.dtype() != first.dtype())
        throw ArgumentError("the parts of a join differ in shape or dtype");
      add_saturating(length, static_cast<std::uint64_t>(shape[dim]));
    }
    shape[dim] = static_cast<std::int64_t>(length);
    if (!checked_nbytes(first.dtype(), shape)) throw ArgumentError("a join is too large");
    const std::uint64_t rows = std::max<std::uint64_t>(element_count(DimsView(shape).first(dim)), 1);
    return like(first, TensorView::deferred(first.dtype(), shape,
                                            std::make_shared<JoinedParts>(std::move(parts), rows)));
  }

  static TensorView like(const TensorView& source, TensorView made) {
    made.set_traits(source.traits());
    return made;
  }

  const Value& recipe_;
  const Dict& stored_;
  /// Null for a member that is no tensor.
  std::map<std::string, const TensorView*> tensors_;
  std::map<std::string, TensorView> sources_;
  std::uint64_t source_bytes_ = 0;
  std::uint64_t made_bytes_ = 0;
};

}  // namespace

void restore_checkpoint_names(const Model& model, const std::string& prefix, Value& tree, Dict& metadata) {
  const std::string name = cat(prefix, checkpoint_recipe_name);
  const std::vector<std::string> files = model.file_names();
  if (tree.get_if<Dict>() == nullptr || std::ranges::find(files, name) == files.end()) return;
  const Value recipe = parse_json(model.file(name).view(), name);
  const auto refuse = [&](const Error& cause) {
    throw FormatError(cat("cannot follow the attached file ", quote(name), ": ", cause.what(),
                          "; load the model and use save_pretrained, which writes it anew"));
  };
  try {
    tree = CheckpointRecipe(recipe, tree.as<Dict>()).follow();
  } catch (const ArgumentError& error) {
    refuse(error);
  } catch (const NotFoundError& error) {
    refuse(error);
  }
  // It says that the tensors are as the model runs them.
  std::erase_if(metadata.members,
                [](const Member& member) { return key_text(member.key) == "mstore.buffers"; });
}

}  // namespace mstore
