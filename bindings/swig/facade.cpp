#include "facade.hpp"

#include "api/plain.hpp"
#include "api/sources.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "options.hpp"
#include "os/file.hpp"

namespace mstore::facade {
namespace {

std::tuple<std::string, Globs, ImportOptions> for_converting(const Value& options) {
  return Options::read(options, [](const Options& given) {
    return std::tuple{given.format(), given.select(), given.for_taking()};
  });
}

}  // namespace

Value plain_paths(const std::vector<std::filesystem::path>& paths) {
  List list;
  for (const std::filesystem::path& path : paths) list.items.emplace_back(Bytes(path.string()));
  return list;
}

Value ModelHandle::path() const {
  return Bytes(path_);
}

Value ModelHandle::reference() const {
  const Version version = model.version().value_or(Version());
  return Tuple{
      {path(), id(), version.name, version.number, static_cast<int>(options_.mode), options_.verify ? 1 : 0}};
}

std::string ModelHandle::id() const {
  return model.id();
}

std::string ModelHandle::format() const {
  return model.format();
}

bool ModelHandle::only_maps() const {
  if (in_remote_ || options_.mode == Mode::copy) return false;
  const std::string& kind = model.format();
  return kind == "mstore" || kind == "safetensors";
}

Value ModelHandle::version() const {
  return plain(model.version());
}

Value ModelHandle::metadata() const {
  return model.metadata();
}

Value ModelHandle::file_names() const {
  return plain(model.file_names());
}

Value ModelHandle::file(const std::string& name) const {
  return model.file(name);
}

Value ModelHandle::count() const {
  return model.size();
}

Value ModelHandle::names() const {
  return plain(model.names());
}

Value ModelHandle::contains(const std::string& name) const {
  return model.contains(name);
}

Tree* ModelHandle::get(const std::string& name) const {
  return new Tree{model.get(name)};
}

Tree* ModelHandle::get_copy(const std::string& name) const {
  Source& source = *ModelAccess::source(model);
  return new Tree{source.copy_of(source.description().find(name))};
}

Tree* ModelHandle::rows(const std::string& name, const Value& begin, const Value& end) const {
  return new Tree{model.rows(name, Options::typed<std::int64_t>(begin, "begin", "a whole number"),
                             Options::typed<std::int64_t>(end, "end", "a whole number"))};
}

Tree* ModelHandle::tree(const Value& select, const Value& subtree) const {
  return new Tree{
      model.tree(Options::globs(select), subtree.is_none() ? "" : Options::text(subtree, "subtree"))};
}

Value ModelHandle::info(const std::string& name) const {
  return plain(model.info(name));
}

Value ModelHandle::locate(const std::string& name) const {
  const std::optional<FileRange> range = model.locate(name);
  return range ? Value(Tuple{{Bytes(range->path), range->offset, range->length}}) : Value();
}

Value ModelHandle::stats(const std::string& name) const {
  return plain(model.stats(name));
}

Value ModelHandle::sizes() const {
  return plain(model.sizes());
}

Value ModelHandle::verify(const Value& select) const {
  return plain(model.verify(Options::globs(select)));
}

Value ModelHandle::diff(const ModelHandle& other, bool sizes) const {
  return plain(mstore::diff(model, other.model, sizes));
}

void ModelHandle::prefetch() const {
  model.prefetch();
}

void ModelHandle::will_read_all() const {
  if (in_remote_) model.prefetch();
}

void ModelHandle::evict() const {
  model.evict();
}

void WriterHandle::add(const std::string& name, const Value& member) {
  writer_.add(name, member);
}

Value WriterHandle::commit() {
  return plain(writer_.commit());
}

void WriterHandle::abort() {
  writer_.abort();
}

std::string library_version() {
  return std::string(mstore::library_version());
}

Value dtype_table() {
  List table;
  for (const DTypeInfo& type : dtypes()) table.items.emplace_back(Tuple{{std::string(type.name), type.bits}});
  return table;
}

std::string safetensors_dtype(const std::string& name) {
  const std::optional<DType> dtype = dtype_named(name);
  return dtype ? std::string(safetensors::spelling_of(*dtype)) : "";
}

std::string save_file(const Value& tree, const Path& path, const Value& metadata, const Value& options) {
  const auto [format, attachments, durable] = Options::read(options, [&](const Options& given) {
    const std::string named = given.string("format").value_or("mstore");
    return std::tuple{named, given.attachments(metadata), named != "mstore" || given.flag("durable", true)};
  });
  if (format == "mstore") return mstore::save_file(tree, path.bytes, attachments, durable);
  save_foreign(tree, path.bytes, attachments, format, metadata.get_if<Dict>() != nullptr);
  return "";
}

Value encode_safetensors(const Value& tree, const Value& metadata) {
  const Dict strings = metadata.is_none() ? Dict() : Options::typed<Dict>(metadata, "metadata", "a dict");
  return Bytes(safetensors::encode(flatten_for("safetensors", tree), strings, !metadata.is_none()));
}

Tree* decode_safetensors(const Value& bytes) {
  return new Tree{safetensors::decode(Options::typed<Bytes>(bytes, "data", "bytes").view())};
}

Value safetensors_has_metadata(const Path& path) {
  return safetensors::has_metadata(InputFile(os::File::open(path.bytes)));
}

ModelHandle* open_file(const Path& path, const Value& options) {
  const OpenOptions chosen = Options::read(options, &Options::for_opening);
  return new ModelHandle(mstore::open_file(path.bytes, chosen), os::absolute(path.bytes), chosen);
}

Tree* load_file(const Path& path, const Value& options) {
  const auto chosen = Options::read(options, &Options::for_loading);
  return new Tree{
      chosen.finish(mstore::load_file(path.bytes, chosen.opening, chosen.select, chosen.subtree))};
}

Value convert(const Path& source, const Path& destination, const Value& options) {
  const auto [format, select, taking] = for_converting(options);
  return plain_paths(mstore::convert(source.bytes, destination.bytes, format, select, taking));
}

Value convert_quantized(const Path& source, const Path& destination, const Value& options) {
  const auto [format, select, taking] = for_converting(options);
  const QuantizeReport report =
      mstore::convert_quantized(source.bytes, destination.bytes, format, select, taking);
  Value fields = plain(report);
  fields.as<Dict>().set("paths", plain_paths(report.paths));
  return fields;
}

Tree* to_float(const Value& tensor) {
  return new Tree{Options::typed<TensorView>(tensor, "tensor", "a tensor").to_float()};
}

}  // namespace mstore::facade
