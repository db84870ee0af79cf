#include "formats/foreign_source.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"
#include "base/parallel.hpp"
#include "base/report.hpp"
#include "base/text.hpp"
#include "formats/zip/archive.hpp"
#include "formats/zip/crc.hpp"
#include "model/description_builder.hpp"
#include "model/model_id.hpp"
#include "os/eviction.hpp"
#include "os/gathered_reads.hpp"
#include "tensor/footprint.hpp"
#include "tree/decoder.hpp"
#include "tree/subtree.hpp"

namespace mstore {
namespace {

class PartOfFile final : public ByteReader {
 public:
  PartOfFile(const InputFile& input, std::uint64_t start) : input_(input), start_(start) {}
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    input_.file()->read(start_ + offset, out);
  }

 private:
  const InputFile& input_;
  std::uint64_t start_;
};

class ForeignSource final : public Source {
 public:
  ForeignSource(Inputs inputs, Contents contents, const std::string& origin, Mode mode)
      : Source(mode),
        inputs_(std::move(inputs)),
        contents_(std::move(contents)),
        builder_(contents_.attachments),
        storages_(builder_.set_root(contents_.tree)) {
    inputs_.forget_what_was_read();
    for (const auto& [name, data] : contents_.unread_files) builder_.attach(name, data);
    for (StorageData& file : builder_.finish()) storages_.push_back(std::move(file));
    description_ = builder_.description();
    description_.origin = origin;
    alignments_.resize(storages_.size(), 1);
    for (const fb::Tensor& tensor : description_.tensors) {
      std::uint8_t& alignment = alignments_[tensor.storage()];
      alignment =
          std::max(alignment, static_cast<std::uint8_t>(info(static_cast<DType>(tensor.dtype())).size()));
    }
  }

  const Description& description() const override { return description_; }
  std::string format() const override { return contents_.format; }
  std::optional<std::span<const Digest>> digests() const override { return {}; }

  StorageData data(std::uint32_t storage) const override {
    const Home home = inputs_.reading() == Reading::unmapped ? home_of(storage) : Home();
    if (home.input == nullptr) return storages_[storage];
    return {storages_[storage].size, nullptr, std::make_shared<PartOfFile>(*home.input, home.offset)};
  }

  Digest id() const override {
    if (const std::optional<Digest> known = *id_.lock()) return *known;
    const Digest id = model_id(description_, hash_chunks());
    return id_.lock()->emplace(id);
  }

  std::optional<FileRange> locate(std::uint32_t storage, std::uint64_t offset,
                                  std::uint64_t length) const override {
    const Home home = home_of(storage);
    if (home.input == nullptr) return {};
    return FileRange{home.input->path(), home.offset + offset, length};
  }

  Sizes chunk_sizes() const override {
    Sizes sizes;
    for (const StorageData& storage : storages_) sizes.stored_bytes += storage.size;
    return sizes;
  }

  /// Whether a view of it needs a copy, though the others are mapped.
  bool must_be_copied(std::uint32_t storage) const {
    const StorageData& data = storages_[storage];
    return data.reader || reinterpret_cast<std::uintptr_t>(data.address) % alignments_[storage] != 0;
  }

  bool checksummed() const { return contents_.checksummed; }

  Check check(std::span<const std::uint32_t> storages) const override {
    Check result;
    const std::multimap<const StoredMember*, std::uint32_t> users = members_under(storages);
    std::vector<const StoredMember*> members;
    std::vector<bool> covered(storages_.size());
    for (const auto& [member, storage] : users) {
      if (members.empty() || members.back() != member) members.push_back(member);
      covered[storage] = true;
    }
    const auto damage = zip::find_damage(members);
    for (const auto& [member, storage] : users) {
      if (damage.contains(member)) result.damaged[storage] = damage.at(member);
    }

    std::vector<std::byte> scratch(chunk_size);
    for (const std::uint32_t storage : storages) {
      const std::uint64_t size = storages_[storage].size;
      try {
        for (std::uint64_t i = 0; !covered[storage] && i < chunk_count(size); ++i) {
          read(storage, i * chunk_size, std::span(scratch).first(chunk_length(size, i)));
          report_progress({"reading", result.bytes + i * chunk_size});
        }
      } catch (const Error& error) {
        result.damaged[storage] = error.what();
      }
      result.bytes += size;
    }
    return result;
  }

 private:
  struct Home {
    const InputFile* input = nullptr;
    std::uint64_t offset = 0;
  };

  Home home_of(std::uint32_t storage) const {
    const std::byte* address = storages_[storage].address;
    const InputFile* input = inputs_.file_at(address);
    if (input == nullptr) return {};
    return {input, input->offset_of(address)};
  }

  /// The zip members that these storages come from, each with the storages that use it.
  std::multimap<const StoredMember*, std::uint32_t> members_under(
      std::span<const std::uint32_t> storages) const {
    std::vector<bool> wanted(storages_.size());
    for (const std::uint32_t storage : storages) wanted[storage] = true;
    std::multimap<const StoredMember*, std::uint32_t> users;
    std::size_t entry = 0;
    for_each_tensor(contents_.tree, [&](const TensorView& tensor) {
      const std::uint32_t storage = description_.tensors[description_.entries[entry++].tensor()].storage();
      if (!wanted[storage]) return;
      for (const std::byte* address : addresses_in_input(tensor)) {
        if (const StoredMember* member = inputs_.member_at(address)) users.emplace(member, storage);
      }
    });
    return users;
  }

  Buffer map(std::uint32_t storage) override {
    if (inputs_.files().empty()) return borrow(storage);
    const Home home = home_of(storage);
    if (home.input == nullptr || home.offset % alignments_[storage] != 0) return {};
    const Stretch whole = home.input->bytes();
    if (mode() == Mode::readonly) return home.input->buffer(whole.substr(home.offset));
    std::shared_ptr<os::Mapping>& mapping = private_mappings_[home.input];
    if (!mapping) mapping = os::Mapping::of(*home.input->file(), whole.size(), os::Access::copy_on_write);
    return {mapping, mapping->data() + home.offset};
  }

  /// For a model that was made from another's tensors.
  Buffer borrow(std::uint32_t storage) {
    const StorageData& data = storages_[storage];
    if (mode() != Mode::readonly || must_be_copied(storage)) return {};
    if (!lender_) lender_ = std::make_shared<Value>(contents_.tree);
    return {lender_, const_cast<std::byte*>(data.address)};
  }

  void fill(std::span<const Read> reads) const override {
    os::GatheredReads gathered;
    const InputFile* input = nullptr;
    std::shared_ptr<const os::File> file;
    for (const auto& [storage, offset, out] : reads) {
      const Home home = home_of(storage);
      if (home.input == nullptr) {
        storages_[storage].read(offset, out);
        continue;
      }
      if (home.input != input) {
        gathered.flush();
        input = home.input;
        file = input->file();
      }
      gathered.add(*file, home.offset + offset, out);
    }
    gathered.flush();
  }

  void read(std::uint32_t storage, std::uint64_t offset, std::span<std::byte> out) const {
    fill(std::array{Read{storage, offset, out}});
  }

  void bring_in(std::span<const std::byte> mapped) const override { os::populate(mapped); }

  void give_back(std::span<const std::span<const std::byte>> mapped) const override {
    os::page_out(mapped);
    for (const InputFile& input : inputs_.files()) {
      // Parsing, converting and inflating have mapped pages too, and those would stay in the cache.
      if (inputs_.reading() == Reading::mapped)
        os::page_out(std::array{std::span(input.bytes().begin_address(), input.bytes().size())});
      input.file()->drop_cache(0, input.bytes().size());
    }
  }

  std::vector<Digest> hash_chunks() const {
    std::vector<std::pair<std::uint32_t, std::uint64_t>> chunks;
    for (std::uint32_t storage = 0; storage < storages_.size(); ++storage) {
      for (std::uint64_t i = 0; i < chunk_count(storages_[storage].size); ++i)
        chunks.emplace_back(storage, i);
    }
    std::vector<Digest> digests(chunks.size());
    parallel_for(chunks.size(), chunk_sizes().stored_bytes, [&](std::size_t i) {
      const auto [storage, index] = chunks[i];
      std::vector<std::byte> bytes(chunk_length(storages_[storage].size, index));
      read(storage, index * chunk_size, bytes);
      digests[i] = Digest::of(bytes);
      report_progress({"hashing"});
    });
    return digests;
  }

  Inputs inputs_;
  Contents contents_;
  DescriptionBuilder builder_;
  std::vector<StorageData> storages_;
  Description description_;
  std::vector<std::uint8_t> alignments_;
  std::map<const InputFile*, std::shared_ptr<os::Mapping>> private_mappings_;
  /// Keeps what `borrow` has given alive.
  std::shared_ptr<const Value> lender_;
  mutable Guarded<std::optional<Digest>> id_;
};

/// Keeps its source open.
class StreamedStorage final : public ByteReader {
 public:
  StreamedStorage(std::shared_ptr<const Source> source, std::uint32_t storage)
      : source_(std::move(source)), data_(source_->data(storage)) {}
  void read(std::uint64_t offset, std::span<std::byte> out) const override { data_.read(offset, out); }

 private:
  std::shared_ptr<const Source> source_;
  StorageData data_;
};

/// Views can name a file's bytes any number of times, and those that are converted or have gaps cost as much
/// as they name.
void check_expansion(const Inputs& inputs, const Value& tree) {
  std::uint64_t most = 256 << 20;
  for (const InputFile& input : inputs.files()) most += input.bytes().size() * zip::best_deflate_ratio;
  std::uint64_t total = 0;
  for_each_tensor(tree, [&](const TensorView& tensor) {
    if (tensor.size() == 0 || (!tensor.reader() && Footprint(tensor).solid())) return;
    std::uint64_t distinct = tensor.nbytes();
    for (std::size_t i = 0; i < tensor.rank(); ++i) {
      if (tensor.strides()[i] == 0) distinct /= static_cast<std::uint64_t>(tensor.shape()[i]);
    }
    add_saturating(total, distinct);
  });
  if (total > most) {
    throw UnsupportedError(cat("its overlapping or converted views expand to ", total,
                               " bytes, past the limit of ", most,
                               " for its size; save the tensors that they view instead"));
  }
}

}  // namespace

std::shared_ptr<Source> make_foreign_source(Inputs inputs, Contents contents, const std::string& origin,
                                            Mode mode) {
  try {
    if (!inputs.files().empty()) check_expansion(inputs, contents.tree);
    return std::make_shared<ForeignSource>(std::move(inputs), std::move(contents), origin, mode);
  } catch (const UnsupportedError& error) {
    throw UnsupportedError(cat("cannot hold ", quote(origin), ": ", error.what()));
  } catch (const ArgumentError& error) {
    throw FormatError(cat("cannot read ", quote(origin), ": ", error.what()));
  }
}

Value tree_to_write(const Model& model, const std::string& subtree) {
  const std::shared_ptr<Source>& source = ModelAccess::source(model);
  const auto* foreign = dynamic_cast<const ForeignSource*>(source.get());
  // Tensors that may have been written to are those in memory.
  if (foreign == nullptr || source->mode() != Mode::readonly) return model.tree({}, subtree);
  const Description& description = source->description();
  std::map<std::uint32_t, std::shared_ptr<const ByteReader>> readers;
  const auto leaf = [&](std::uint32_t entry) -> Value {
    const TensorRecord record = description.tensor(description.entry(entry).tensor());
    const fb::Storage& storage = description.storage(record.storage);
    if (!foreign->must_be_copied(record.storage) || storage.tensors() > 1 ||
        record.nbytes != storage.size() || !is_contiguous(record.shape, record.strides))
      return source->view(entry);
    std::shared_ptr<const ByteReader>& reader = readers[record.storage];
    if (!reader) reader = std::make_shared<StreamedStorage>(source, record.storage);
    TensorView tensor =
        TensorView::deferred(record.dtype, {record.shape.begin(), record.shape.end()}, reader);
    tensor.set_traits(traits_from(description.entry(entry).traits()));
    return tensor;
  };
  const Subtree part(description, subtree);
  return part.cut_from(decode_tree(description, part.widen({}), leaf));
}

bool is_checksummed_foreign(const Source& source) {
  const auto* foreign = dynamic_cast<const ForeignSource*>(&source);
  return foreign != nullptr && foreign->checksummed();
}

}  // namespace mstore
