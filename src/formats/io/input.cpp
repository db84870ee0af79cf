#include "formats/io/input.hpp"

#include "base/arithmetic.hpp"
#include "base/text.hpp"
#include "tensor/converted_view.hpp"
#include "tree/names.hpp"

namespace mstore {
namespace {

struct ConvertedInput final : DerivedInput {
  ConvertedInput(const std::byte* original, TensorView deferred)
      : address(original), values(std::move(deferred)) {}
  void read(std::uint64_t offset, std::span<std::byte> out) const override { values.read(offset, out); }
  std::vector<const std::byte*> addresses() const override { return {address}; }

  const std::byte* address;
  TensorView values;
};

bool starts_by(Stretch bytes, const std::byte* address) {
  return std::less_equal<>()(bytes.begin_address(), address);
}

}  // namespace

InputFile::InputFile(os::File file, Reading reading, Holding holding) : file_(std::move(file), holding) {
  if (reading == Reading::mapped) {
    auto mapping = os::Mapping::of(*file_.open(), file_.size(), os::Access::read_only);
    bytes_ = text_of(mapping->bytes());
    owner_ = std::move(mapping);
  } else {
    auto unmapped = std::make_shared<UnmappedFile>(file_);
    unmapped_ = unmapped.get();
    bytes_ = Stretch(*unmapped);
    owner_ = owner_for(std::move(unmapped));
  }
}

void InputFile::fail(const std::string& cause) const {
  throw FormatError(cat("cannot read ", quote(path()), ": ", cause));
}

Stretch InputFile::slice(std::uint64_t offset, std::uint64_t length, std::string_view what) const {
  if (!fits(offset, length, bytes().size())) {
    std::uint64_t needed = offset;
    add_saturating(needed, length);
    fail(cat("it has ", bytes().size(), " bytes, and needs ", needed, " for ", what, " at offset ", offset,
             "; it is cut short or damaged, so copy or download it again"));
  }
  return bytes().substr(offset, length);
}

Buffer InputFile::buffer(Stretch part) const {
  return {owner_, const_cast<std::byte*>(part.begin_address()), part.size()};
}

void InputFile::forget_what_was_read() const {
  if (unmapped_ != nullptr) unmapped_->forget();
}

const InputFile& Inputs::add(os::File file, Holding holding) {
  const InputFile& input = files_.emplace_back(std::move(file), reading_, holding);
  if (!input.bytes().empty()) files_by_end_.emplace(input.bytes().end_address(), &input);
  return input;
}

void Inputs::add_member(StoredMember member) {
  const std::byte* end = member.bytes.end_address();
  if (!member.bytes.empty()) members_by_end_.emplace(end, std::move(member));
}

void Inputs::forget_what_was_read() {
  for (const InputFile& input : files_) input.forget_what_was_read();
}

std::vector<const StoredMember*> Inputs::members() const {
  std::vector<const StoredMember*> all;
  for (const auto& [end, member] : members_by_end_) all.push_back(&member);
  return all;
}

const InputFile* Inputs::file_at(const std::byte* address) const {
  const auto next = files_by_end_.upper_bound(address);
  return next != files_by_end_.end() && starts_by(next->second->bytes(), address) ? next->second : nullptr;
}

const StoredMember* Inputs::member_at(const std::byte* address) const {
  // An empty array lies at its member's end.
  const auto next = members_by_end_.lower_bound(address);
  return next != members_by_end_.end() && starts_by(next->second.bytes, address) ? &next->second : nullptr;
}

TensorView converted_input(const TensorView& tensor, Conversion conversion) {
  Dims byte_strides = tensor.strides();
  for (std::size_t i = 0; i < tensor.rank(); ++i)
    byte_strides[i] = tensor.shape()[i] > 1 ? byte_strides[i] * info(tensor.dtype()).size() : 0;
  TensorView values = converted_view(tensor.data(), tensor.dtype(), tensor.shape(), std::move(byte_strides),
                                     conversion, tensor.buffer().owner);
  return TensorView::deferred(tensor.dtype(), tensor.shape(),
                              std::make_shared<ConvertedInput>(tensor.data(), std::move(values)));
}

std::vector<const std::byte*> addresses_in_input(const TensorView& tensor) {
  const auto* derived = dynamic_cast<const DerivedInput*>(tensor.reader().get());
  return derived != nullptr ? derived->addresses() : std::vector{tensor.data()};
}

void for_each_tensor(const Value& tree, const std::function<void(const TensorView&)>& visit) {
  if (const auto* tensor = tree.get_if<TensorView>()) {
    visit(*tensor);
  } else if (const std::vector<Value>* items = items_of(tree)) {
    for (const Value& item : *items) for_each_tensor(item, visit);
  } else if (const Dict* dict = members_of(tree)) {
    for (const Member& member : dict->members) for_each_tensor(member.value, visit);
  }
}

}  // namespace mstore
