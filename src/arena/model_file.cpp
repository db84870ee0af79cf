#include "arena/model_file.hpp"

#include "arena/chunk_writer.hpp"
#include "arena/mapped_source.hpp"
#include "os/context.hpp"

namespace mstore {
namespace {

class FileSink final : public ChunkSink {
 public:
  explicit FileSink(os::BlockWriter& body) : body_(body) {}

  Location append(const Digest& /*digest*/, std::span<const std::byte> bytes, std::uint64_t alignment,
                  bool lent, std::uint64_t more) override {
    body_.pad_to(alignment);
    const Location location{{}, body_.size()};
    body_.expect(bytes.size() + more);
    lent ? body_.lend(bytes) : body_.append(bytes);
    return location;
  }
  void settle() override { body_.settle(); }
  bool is_own(const Digest& /*segment*/) const override { return true; }
  void read_back(const Location& location, std::span<std::byte> out) override {
    body_.read(location.offset, out);
  }

 private:
  os::BlockWriter& body_;
};

}  // namespace

Digest write_model_file(const std::string& path, const Description& description,
                        std::span<const StorageData> storages, bool durable) {
  const Context context = Context::begin();
  os::StagedFile staged = os::StagedFile::beside(context.file_system(), path);
  ContainerWriter container(staged, durable);
  FileSink sink(container.body());
  ChunkWriter chunks(sink, context);
  chunks.write(storages);
  chunks.fit_budgets();
  const Catalog catalog = Catalog::of(description, chunks.placed().digests);
  container.finish(magic::model_file, finished_bytes(encode_manifest(catalog, chunks.placed().places)));
  durable ? staged.publish_durably() : staged.publish();
  return catalog.id;
}

std::shared_ptr<Source> open_model_file(os::File file, Mode mode) {
  const Header header = read_header(file, magic::model_file);
  Manifest manifest(file, header, mode != Mode::copy);
  std::vector<Segment> segments;
  segments.emplace_back(std::move(file), header);
  return std::make_shared<MappedSource>(
      std::make_shared<StoredModel>(std::move(manifest), std::move(segments), ""), mode);
}

}  // namespace mstore
