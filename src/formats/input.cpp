#include "formats/input.hpp"

#include "base/arithmetic.hpp"
#include "base/text.hpp"

namespace mstore {

InputFile::InputFile(os::File file)
    : file_(std::move(file)), mapping_(os::Mapping::of(file_, file_.status().size, os::Access::read_only)) {}

std::string_view InputFile::bytes() const {
  return text_of(mapping_->bytes());
}

void InputFile::fail(const std::string& cause) const {
  throw FormatError(cat("cannot read ", quote(path()), ": ", cause));
}

std::string_view InputFile::slice(std::uint64_t offset, std::uint64_t length, std::string_view what) const {
  if (!fits(offset, length, bytes().size())) {
    std::uint64_t needed = offset;
    add_saturating(needed, length);
    fail(cat("it has ", bytes().size(), " bytes, and needs ", needed, " for ", what, " at offset ", offset,
             "; it is cut short or damaged, so copy or download it again"));
  }
  return bytes().substr(offset, length);
}

Buffer InputFile::buffer(std::string_view part) const {
  return {mapping_, mapping_->data() + (part.data() - bytes().data()), part.size()};
}

}  // namespace mstore
