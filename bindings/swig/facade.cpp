#include "facade.hpp"

#include "api/plain.hpp"
#include "api/sources.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "options.hpp"
#include "os/file.hpp"

namespace mstore::facade {
namespace {

Value plain_paths(const std::vector<std::filesystem::path>& paths) {
  List list;
  for (const std::filesystem::path& path : paths) list.items.emplace_back(Bytes(path.string()));
  return list;
}

/// The version itself, or if that has been removed, another with its bytes.
Model open_same(const Store& store, const Version& version, const OpenOptions& options) {
  try {
    return store.open(version, options);
  } catch (const NotFoundError&) {
    return store.open(cat(version.name, "@", version.id), options);
  }
}

std::pair<Attachments, CommitOptions> for_saving(const Value& metadata, const Value& options) {
  return Options::read(options, [&](const Options& given) {
    return std::pair{given.attachments(metadata), given.for_committing()};
  });
}

std::pair<OpenOptions, Globs> for_loading(const Value& options) {
  return Options::read(options,
                       [](const Options& given) { return std::pair{given.for_opening(), given.select()}; });
}

std::pair<std::string, Globs> for_converting(const Value& options) {
  return Options::read(options,
                       [](const Options& given) { return std::pair{given.format(), given.select()}; });
}

GcOptions for_collecting(const Options& given) {
  GcOptions chosen{given.flag("dry_run")};
  if (const Value& wait = given["wait"]; !wait.is_none()) {
    const auto* whole = wait.get_if<std::int64_t>();
    const double seconds =
        whole != nullptr ? static_cast<double>(*whole) : Options::typed<double>(wait, "wait", "seconds");
    if (!(seconds >= 0)) throw ArgumentError("'wait' must not be negative");
    chosen.wait = std::chrono::milliseconds(static_cast<std::int64_t>(std::min(seconds, 1e9) * 1000));
  }
  return chosen;
}

}  // namespace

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

Tree* ModelHandle::tree(const Value& select) const {
  return new Tree{model.tree(Options::globs(select))};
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

StoreHandle::StoreHandle() = default;

StoreHandle::StoreHandle(const Path& path) : store_(path.bytes) {}

Value StoreHandle::path() const {
  return Bytes(store_.path().string());
}

Value StoreHandle::save(const std::string& name, const Value& tree, const Value& metadata,
                        const Value& options) const {
  const auto [attachments, committing] = for_saving(metadata, options);
  return plain(store_.save(name, tree, attachments, committing));
}

WriterHandle* StoreHandle::writer(const std::string& name, const Value& metadata,
                                  const Value& options) const {
  const auto [attachments, committing] = for_saving(metadata, options);
  return new WriterHandle(store_.writer(name, attachments, committing));
}

Value StoreHandle::derive(const std::string& base, const Value& tensors, const Value& metadata,
                          const Value& options) const {
  const auto [changes, name, committing] = Options::read(options, [&](const Options& given) {
    Changes asked{tensors.is_none() ? Dict() : Options::typed<Dict>(tensors, "tensors", "a dict"),
                  Options::strings(given["delete"], "delete"), given.attachments(metadata)};
    return std::tuple{std::move(asked), given.string("name"), given.for_committing()};
  });
  return plain(store_.derive(base, name, changes, committing));
}

Value StoreHandle::import_model(const Path& source, const std::string& name, const Value& options) const {
  const auto [select, committing] = Options::read(
      options, [](const Options& given) { return std::pair{given.select(), given.for_committing()}; });
  return plain(store_.import_model(source.bytes, name, select, committing));
}

ModelHandle* StoreHandle::open(const std::string& ref, const Value& options) const {
  const OpenOptions chosen = Options::read(options, &Options::for_opening);
  return new ModelHandle(store_.open(ref, chosen), store_.path(), chosen);
}

Tree* StoreHandle::load(const std::string& ref, const Value& options) const {
  const auto [opening, select] = for_loading(options);
  return new Tree{store_.load(ref, opening, select)};
}

Value StoreHandle::export_model(const std::string& ref, const Path& destination, const Value& options) const {
  return plain_paths(store_.export_model(ref, destination.bytes, Options::read(options, &Options::format)));
}

Value StoreHandle::names() const {
  return plain(store_.names());
}

Value StoreHandle::resolve(const std::string& ref) const {
  return plain(store_.resolve(ref));
}

Value StoreHandle::log(const std::string& name) const {
  return plain(store_.log(name));
}

Value StoreHandle::metadata(const Value& version) const {
  return store_.metadata(Options::version(version));
}

Value StoreHandle::tag(const std::string& ref, const std::string& tag) const {
  return plain(store_.tag(ref, tag));
}

void StoreHandle::untag(const std::string& name, const std::string& tag) const {
  store_.untag(name, tag);
}

Value StoreHandle::remove(const std::string& ref, bool all) const {
  return plain(store_.remove(ref, all));
}

Value StoreHandle::prune(const std::string& name, const Value& keep) const {
  const std::int64_t count = Options::typed<std::int64_t>(keep, "keep", "a whole number");
  if (count < 0) throw ArgumentError("'keep' must not be negative");
  return plain(store_.prune(name, static_cast<std::size_t>(count)));
}

Value StoreHandle::gc(const Value& options) const {
  return plain(store_.gc(Options::read(options, for_collecting)));
}

Value StoreHandle::verify(const Value& ref) const {
  return plain(ref.is_none() ? store_.verify()
                             : store_.verify(Options::typed<std::string>(ref, "ref", "text")));
}

Value StoreHandle::diff(const std::string& a, const std::string& b, bool sizes) const {
  return plain(store_.diff(a, b, sizes));
}

Value StoreHandle::usage() const {
  return plain(store_.usage());
}

Value StoreHandle::copy(const Value& refs, const StoreHandle& destination) const {
  const std::vector<std::string> texts = Options::strings(refs, "refs");
  return plain(store_.copy_with_report({texts.begin(), texts.end()}, destination.store_));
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
  save_foreign(tree, path.bytes, attachments, format);
  return "";
}

ModelHandle* open_file(const Path& path, const Value& options) {
  const OpenOptions chosen = Options::read(options, &Options::for_opening);
  return new ModelHandle(mstore::open_file(path.bytes, chosen), os::absolute(path.bytes), chosen);
}

ModelHandle* reopen(const Value& reference) {
  const std::string path(reference[0].as<Bytes>().view());
  const Version version{.name = reference[2].as<std::string>(),
                        .number = static_cast<std::uint64_t>(reference[3].as<std::int64_t>()),
                        .id = reference[1].as<std::string>()};
  const OpenOptions options{static_cast<Mode>(reference[4].as<std::int64_t>()),
                            reference[5].as<std::int64_t>() != 0};
  Model model =
      version.name.empty() ? mstore::open_file(path, options) : open_same(Store(path), version, options);
  if (model.id() != version.id)
    throw ConflictError(cat(quote(path), " has been replaced since it was opened; keep versions in a store"));
  return new ModelHandle(std::move(model), path, options);
}

Tree* load_file(const Path& path, const Value& options) {
  const auto [opening, select] = for_loading(options);
  return new Tree{mstore::load_file(path.bytes, opening, select)};
}

Value convert(const Path& source, const Path& destination, const Value& options) {
  const auto [format, select] = for_converting(options);
  return plain_paths(mstore::convert(source.bytes, destination.bytes, format, select));
}

Value convert_quantized(const Path& source, const Path& destination, const Value& options) {
  const auto [format, select] = for_converting(options);
  const QuantizeReport report = mstore::convert_quantized(source.bytes, destination.bytes, format, select);
  Value fields = plain(report);
  fields.as<Dict>().set("paths", plain_paths(report.paths));
  return fields;
}

Tree* to_float(const Value& tensor) {
  return new Tree{Options::typed<TensorView>(tensor, "tensor", "a tensor").to_float()};
}

}  // namespace mstore::facade
