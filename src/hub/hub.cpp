#include "hub/hub.hpp"

#include <algorithm>
#include <filesystem>
#include <map>

#include "base/digest.hpp"
#include "base/text.hpp"
#include "hub/choice.hpp"
#include "hub/download.hpp"
#include "hub/local_cache.hpp"
#include "os/file_lock.hpp"

namespace mstore::hub {
namespace {

constexpr std::uint64_t largest_index = 256 << 20;

/// Where each file's bytes are, by its path in the repository.
using Places = std::map<std::string, std::string>;

/// One repository's files in a workspace, which one process uses at a time.
class Workplace {
 public:
  Workplace(const Context& context, const std::string& workspace, const Address& address)
      : file_system_(context.file_system()),
        folder_(cat(workspace, "/hf--", address.flat_name())),
        stem_(cat(workspace, "/hf-", Digest::of(bytes_of(address.repository)).hex().substr(0, 16), "-")),
        lock_(stem_ + "lock") {
    lock_.acquire(os::FileLock::Kind::exclusive, context, cat("another import of ", quote(address.text())));
  }
  Workplace(const Workplace&) = delete;
  Workplace& operator=(const Workplace&) = delete;
  ~Workplace() {
    remove_folder();
    // While it is held, so that whoever gets this file next finds it removed, and starts again.
    file_system_.remove_quietly(lock_.path());
  }

  /// The start of the path of each download.
  const std::string& stem() const { return stem_; }

  /// Links, since gc sweeps files and leaves folders.
  const std::string& lay_out(const Places& places) {
    remove_folder();
    for (const auto& [name, place] : places) {
      // Or a link could be made through another.
      const auto inner = places.lower_bound(name + "/");
      if (inner != places.end() && inner->first.starts_with(name + "/"))
        throw FormatError(
            cat("the hub lists ", quote(name), " as a file and as a folder; check HF_ENDPOINT"));
      const std::string link = cat(folder_, "/", name);
      std::error_code error;
      std::filesystem::create_directories(os::parent_of(link), error);
      if (!error) std::filesystem::create_symlink(place, link, error);
      if (error) throw SystemError(error.value(), "create", link);
    }
    return folder_;
  }

  void remove_downloads() const {
    const std::string workspace = os::parent_of(stem_);
    for (const std::string& name : os::list_directory(workspace)) {
      const std::string path = cat(workspace, "/", name);
      if (path.starts_with(stem_) && path != lock_.path()) file_system_.remove_quietly(path);
    }
  }

 private:
  void remove_folder() const noexcept {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  os::FileSystem& file_system_;
  const std::string folder_;
  const std::string stem_;
  os::FileLock lock_;
};

/// Finds a repository's files in huggingface_hub's cache, and else downloads them.
class Supplier {
 public:
  Supplier(const Context& context, const Address& address)
      : call_(context), settings_(Settings::from_environment()), cache_(settings_, address) {
    call_.begin("listing");
    listing_ = settings_.offline ? cache_.list() : service_.emplace(settings_, address).list(call_);
  }

  const Listing& listing() const { return listing_; }

  Places supply(const std::set<std::string>& files, const Workplace& workplace) const {
    call_.begin("verifying");
    Places places;
    std::set<std::string> missing;
    for (const std::string& file : files) {
      const std::string cached = cache_.path_of(listing_, file);
      const File& listed = listing_.files.at(file);
      if (listed.has_hash() ? !cached.empty() && listed.is_at(cached, call_) : !service_) {
        places[file] = cached;
      } else {
        missing.insert(file);
      }
    }
    if (missing.empty()) return places;
    if (!service_) {
      throw CorruptError(cat(quote(cache_.path_of(listing_, *missing.begin())), ", which is ",
                             quote(*missing.begin()),
                             ", fails its hash; unset HF_HUB_OFFLINE, and import it again"));
    }
    // An ONNX file is refused unless its data lies beside it, so both come from one place.
    if (std::ranges::any_of(files, [](const std::string& file) { return file.ends_with(".onnx"); }))
      missing = files;
    Downloads downloads(call_, *service_, listing_, workplace.stem());
    downloads.fetch(missing);
    for (const std::string& file : missing) places[file] = downloads.path_of(file);
    return places;
  }

  std::string read_text(const std::string& file, const Workplace& workplace) const {
    if (listing_.files.at(file).size > largest_index)
      throw UnsupportedError(cat(quote(file), " passes the limit of ", largest_index, " bytes on JSON"));
    std::string text(listing_.files.at(file).size, '\0');
    os::File::open(supply({file}, workplace).at(file)).read(0, std::as_writable_bytes(std::span(text)));
    return text;
  }

 private:
  const net::Call call_;
  const Settings settings_;
  const LocalCache cache_;
  /// Empty when offline.
  std::optional<Service> service_;
  Listing listing_;
};

}  // namespace

void with_snapshot(const Context& context, const std::string& address, const Globs& select,
                   const ImportOptions& options, const std::function<std::string()>& workspace,
                   const std::function<void(const Snapshot&)>& use) {
  const Address parsed = Address::parse(address);
  const Supplier supplier(context, parsed);
  Workplace workplace(context, workspace(), parsed);
  const Choice chosen =
      choose_files(supplier.listing(), select, options, parsed.text(),
                   [&](const std::string& file) { return supplier.read_text(file, workplace); });
  Snapshot snapshot{workplace.lay_out(supplier.supply(chosen.files, workplace)), chosen.models};
  if (!snapshot.select.empty()) snapshot.select.emplace_back("*");
  snapshot.metadata.append("mstore.hub_repository", parsed.repository);
  snapshot.metadata.append("mstore.hub_commit", supplier.listing().commit);
  use(snapshot);
  workplace.remove_downloads();
}

}  // namespace mstore::hub
