#include "formats/io/held_file.hpp"

#include "base/text.hpp"
#include "mstore/error.hpp"

namespace mstore {

HeldFile::HeldFile(os::File file, Holding holding) : path_(file.path()), status_(file.status()) {
  if (holding == Holding::open) kept_ = std::make_shared<os::File>(std::move(file));
}

std::shared_ptr<const os::File> HeldFile::open() const {
  if (kept_) return kept_;
  auto file = std::make_shared<const os::File>(os::File::open(path_));
  // A new file may get a deleted one's inode.
  if (const os::Status now = file->status(); !now.same_file(status_) || now.modified != status_.modified)
    throw CorruptError(cat(quote(path_), " was changed while its model was open; open the model again"));
  return file;
}

}  // namespace mstore
