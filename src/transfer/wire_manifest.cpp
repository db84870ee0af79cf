#include "transfer/wire_manifest.hpp"

#include <sys/mman.h>

#include <cerrno>

#include "base/text.hpp"
#include "model/model_id.hpp"
#include "os/file_system.hpp"

namespace mstore::wire {
namespace {

/// Manifests are read and written as files.
os::File file_in_memory() {
  const std::string name = "the manifest in transit";
  const int descriptor = ::memfd_create("mstore", MFD_CLOEXEC);
  if (descriptor < 0) throw SystemError(errno, "create", name);
  return {descriptor, name};
}

}  // namespace

std::string encode(const Digest& id, const Description& description, const Placement& placement) {
  const os::StagedFile staged =
      os::StagedFile::inside(os::FileSystem::real(), std::filesystem::temp_directory_path(), "");
  const os::File& file = staged.file();
  ContainerWriter(staged, false)
      .finish(magic::manifest, finished_bytes(encode_manifest(id, description, placement)));
  std::string bytes(file.status().size, '\0');
  file.read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

Manifest decode(std::string_view bytes) {
  const os::File file = file_in_memory();
  os::FileSystem::real().write_all(file, 0, bytes_of(bytes));
  Manifest manifest(file, read_header(file, magic::manifest), false);
  if (model_id(manifest.description(), manifest.digests()) != manifest.id())
    manifest.description().damaged("its contents do not give its id");
  return manifest;
}

}  // namespace mstore::wire
