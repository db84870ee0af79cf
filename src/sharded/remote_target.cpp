#include <algorithm>
#include <unordered_map>

#include "arena/chunk_writer.hpp"
#include "model/model_id.hpp"
#include "remote/commit.hpp"
#include "remote/routes.hpp"
#include "sharded/target.hpp"
#include "store/commit.hpp"
#include "store/history_edits.hpp"
#include "tensor/memory.hpp"
#include "transfer/chunk_sender.hpp"
#include "transfer/stock.hpp"

namespace mstore::sharded {
namespace {

using remote::PieceTable;

constexpr std::uint64_t coded_at_once = 8 << 20;
/// A `PackWriter` that expects no more than this keeps its packs small and few, and so its memory.
constexpr std::uint64_t most_announced = 192 << 20;

/// Each rank uploads packs of its own, and only the coordinator's commit names them. So the rules of a push
/// hold: a pack counts while its stamp is at or above the floor, and an old chunk while an index lists it.
class RemoteTarget final : public Target {
 public:
  explicit RemoteTarget(remote::Client& client) : client_(client) {}

  Allowance allowance(std::uint64_t /*bytes*/) const override { return {}; }

  std::string open(const std::string& name, const CommitOptions& options, std::size_t chunks) override {
    name_ = name;
    options_ = options;
    digests_.resize(chunks);
    hashes_.resize(chunks);
    client_.backend().require_writable();
    remote::RootPtr root = client_.root(call_);
    if (!root) root = remote::create_remote(call_, client_);
    remote::require_conditional_writes(call_, client_, *root);
    if (options.expect.number) {
      client_.reading(call_, [&](const remote::RootPtr& current) {
        edit::require_expected(client_.history(call_, *current, name).versions, "", options.expect);
      });
    }
    return root->identity.hex();
  }

  void join(std::string_view briefing, std::uint64_t bytes) override {
    const auto require_same = [&](const remote::RootPtr& root) {
      if (root && root->identity.hex() == briefing) return;
      throw ArgumentError(cat(quote(client_.location()), " is not the remote that rank 0 saves to; ",
                              "use one that all ranks reach"));
    };
    for (remote::RootPtr root = client_.root(call_); !stock_;) {
      require_same(root);
      try {
        stock_.emplace(call_, client_, nullptr, root);
      } catch (const remote::MissingObject&) {
        if (!client_.move_on(call_, root)) throw;
      }
    }
    stock_->take_over(std::exchange(own_packs_, {}));
    stock_->packs().expect(std::min(bytes, most_announced));
    call_.begin("saving", bytes);
    if (memory_.data == nullptr) memory_ = allocate(2 * coded_at_once, bytes > chunk_size);
  }

  void store(std::span<const StorageData> chunks, std::span<const DType> dtypes) override {
    std::vector<Outgoing> batch;
    std::uint64_t bytes = 0;
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      if (bytes + chunks[i].size > coded_at_once) send(batch, std::exchange(bytes, 0));
      const std::span scratch(memory_.data + bytes, chunks[i].size);
      batch.push_back({&chunks[i], dtypes[i], scratch, {scratch.data() + coded_at_once, scratch.size()}});
      bytes += round_up(chunks[i].size, chunk_alignment);
    }
    send(batch, bytes);
  }

  void report(WireWriter& out) override {
    stock_->flush();
    own_packs_ = stock_->own_packs();
    stock_.reset();
    out.put_list(std::exchange(names_, {}));
    for (const PieceTable& pack : own_packs_) {
      remote::PieceTableBuilder table;
      table.add(pack);
      out.put_text(text_of(table.finish(remote::Kind::index).bytes()));
    }
  }

  void take_report(std::span<const std::uint32_t> numbers, WireReader& in) override {
    const auto names = in.get_list<remote::ChunkName>();
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      hashes_[numbers[i]] = names.at(i).hash;
      digests_[numbers[i]] = names.at(i).digest;
    }
    while (!in.at_end()) {
      const std::span<const std::byte> bytes = bytes_of(in.get_text());
      const Buffer aligned = allocate(bytes.size(), true);
      std::ranges::copy(bytes, aligned.data);
      packs_.push_back(
          PieceTable::of_index(remote::Object::check(remote::Kind::index, aligned, "a rank's pack")));
    }
  }

  std::optional<Version> commit(const Description& description) override {
    std::unordered_map<Digest, Sha256> known;
    for (std::size_t i = 0; i < digests_.size(); ++i) {
      if (known.try_emplace(digests_[i], hashes_[i]).first->second != hashes_[i])
        throw_collision(digests_[i]);
    }
    const Catalog catalog = Catalog::of(description, digests_);
    Draft draft{catalog, std::exchange(packs_, {}), {model_seal(description, digests_, hashes_)}};
    call_.begin("committing");
    std::optional<Version> version;
    remote::commit(call_, client_, client_.require_root(call_),
                   [&](const remote::Root& current) -> std::optional<remote::Root> {
                     version.reset();
                     if (!draft.stock || !draft.stock->holds_under(current)) {
                       if (!list_pieces(draft, current)) return {};
                     }
                     remote::Root next = current;
                     version = enter_version(draft, next);
                     return next;
                   });
    return version;
  }

 private:
  struct Outgoing {
    const StorageData* data;
    DType dtype;
    std::span<std::byte> scratch;
    std::span<std::byte> coded_bytes;
    std::span<const std::byte> bytes;
    remote::ChunkName name;
    coding::Coded coded;
  };
  /// A version that is yet to be committed.
  struct Draft {
    const Catalog& catalog;
    std::vector<PieceTable> packs;
    remote::ModelRecord record;
    /// What the manifest was made from.
    std::optional<Stock> stock;
  };

  /// Not by a chain of deltas that a host with nothing would pay too much for.
  bool is_held(const Outgoing& chunk) {
    const auto length = static_cast<std::uint32_t>(chunk.bytes.size());
    if (is_zero_chunk(chunk.name.digest, length)) {
      if (chunk.name.hash != zero_hash) throw_collision(chunk.name.digest);
      return true;
    }
    const auto route = remote::cheapest_route(stock_->holdings(), chunk.name.hash, length);
    return route &&
           (route->pieces.size() == 1 || static_cast<std::int64_t>(route->cost) <= cold_allowance(length));
  }

  void send(std::vector<Outgoing>& batch, std::uint64_t bytes) {
    call_.context().parallel_for(batch.size(), bytes, [&](std::size_t i) {
      Outgoing& chunk = batch[i];
      chunk.bytes = chunk.data->view(0, chunk.scratch);
      chunk.name = {Sha256::of(chunk.bytes), Digest::of(chunk.bytes)};
      if (chunk.bytes.size() >= shortest_coded && !is_held(chunk))
        chunk.coded = coding::encode(chunk.dtype, chunk.bytes, {}, chunk.coded_bytes);
    });
    for (const Outgoing& chunk : batch) {
      names_.push_back(chunk.name);
      call_.advance(std::ssize(chunk.bytes));
      if (is_held(chunk)) continue;
      const bool is_raw = chunk.coded.form == coding::Form::raw;
      const std::span<const std::byte> sent =
          is_raw ? chunk.bytes : chunk.coded_bytes.first(chunk.coded.size);
      remote::Piece piece{chunk.name.hash, static_cast<std::uint32_t>(chunk.bytes.size()), chunk.coded.form};
      piece.checksum = (is_raw ? chunk.name.digest : Digest::of(sent)).low;
      stock_->holdings().add(stock_->packs().add(piece, sent, 0));
    }
    batch.clear();
    call_.report();
  }

  /// Uploads the manifest, unless a chunk may no longer be named under this root.
  bool list_pieces(Draft& draft, const remote::Root& root) {
    draft.stock.emplace(call_, client_, nullptr, std::make_shared<const remote::Root>(root));
    draft.stock->take_over(draft.packs);
    std::optional<remote::Object> manifest;
    try {
      manifest = remote::RemoteManifest::encode(call_, draft.catalog, hashes_, draft.stock->holdings());
    } catch (const remote::MissingObject&) {
      return false;
    }
    draft.record.manifest = manifest->upload(call_, client_.backend(), remote::Kind::manifest, root.floor);
    return true;
  }

  Version enter_version(Draft& draft, remote::Root& next) {
    const Digest& id = draft.catalog.id;
    remote::RemoteHistory history = client_.history(call_, next, name_);
    edit::require_expected(history.versions, "", options_.expect);
    if (history.models.contains(id) && history.models.at(id).seal != draft.record.seal) {
      throw ConflictError(cat("another model of ", history.versions.describe(), " has the id ", id.hex(),
                              ", which one of them was made to have; nothing was saved"));
    }
    history.models[id] = draft.record;
    std::uint64_t bytes_added = 0;
    for (const PieceTable& pack : draft.stock->own_packs()) bytes_added += pack.packs()[0].table_offset;
    const Commit commit = history.versions.append(id, commit_time(), bytes_added);
    for (const std::string& tag : options_.tags) history.versions.set_tag(tag, commit.number);
    remote::enter_history(call_, client_, next, history);
    draft.stock->enter_index(call_, next, {&id, 1});
    return history.versions.version(commit);
  }

  const net::Call call_;
  remote::Client& client_;

  // The coordinator's.
  std::string name_;
  CommitOptions options_;
  std::vector<Digest> digests_;
  std::vector<Sha256> hashes_;
  std::vector<PieceTable> packs_;

  // For this rank's own chunks.
  std::optional<Stock> stock_;
  Buffer memory_;
  std::vector<remote::ChunkName> names_;
  /// From the last time through, in case there is another.
  std::vector<PieceTable> own_packs_;
};

}  // namespace

std::unique_ptr<Target> remote_target(remote::Client& client) {
  return std::make_unique<RemoteTarget>(client);
}

}  // namespace mstore::sharded
