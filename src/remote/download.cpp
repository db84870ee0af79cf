#include "remote/download.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "coding/coding.hpp"

namespace mstore::remote {
namespace {

constexpr std::uint64_t mebibyte = 1 << 20;

/// Groups whole routes, so that a small download still has work for every connection and core, and a large
/// one holds few undecoded pieces at a time.
PieceReader reader_for(std::span<const Route> routes) {
  constexpr std::uint64_t fewest_groups = 8;
  std::uint64_t total_cost = 0;
  std::uint64_t total_raw = 0;
  for (const Route& route : routes) {
    total_cost += route.cost;
    total_raw += route.pieces[0].raw_length;
  }
  const std::uint64_t usual_cost = std::clamp(total_cost / fewest_groups, 2 * mebibyte, 8 * mebibyte);
  const std::uint64_t most_raw = std::clamp(total_raw / (2 * fewest_groups), 8 * mebibyte, 64 * mebibyte);

  PieceReader reader;
  std::uint64_t cost = 0;
  std::uint64_t raw = 0;
  for (const Route& route : routes) {
    for (const Piece& piece : route.pieces) reader.add(piece);
    cost += route.cost;
    raw += route.pieces[0].raw_length;
    // Each step of a chain takes a request for each group, so deep ones get larger groups.
    if (route.pieces.size() > 3 ? cost < 16 * mebibyte : cost < usual_cost && raw < most_raw) continue;
    reader.end_group();
    cost = raw = 0;
  }
  return reader;
}

class Download {
 public:
  using Take = std::function<bool(std::size_t, std::span<const std::byte>)>;

  Download(const Call& call, std::span<const Route> routes, LocalChunks* local, const Take& take)
      : arrivals(routes.size()),
        call_(call),
        routes_(routes),
        local_(local),
        take_(take),
        awaited_(routes.size()) {
    for (std::size_t route = 0; route < routes.size(); ++route) {
      firsts_.push_back(route_of_.size());
      route_of_.insert(route_of_.end(), routes[route].pieces.size(), route);
      awaited_[route] = routes[route].pieces.size();
    }
    bytes_.resize(route_of_.size());
  }

  void run(Backend& backend) {
    const auto take = [&](std::size_t piece, PieceReader::Bytes bytes) {
      bytes_[piece] = std::move(bytes);
      settle(piece);
    };
    const auto fail = [&](std::size_t piece, PieceReader::Fault fault) {
      {
        const std::lock_guard lock(mutex_);
        arrivals[route_of_[piece]] = {fault == PieceReader::Fault::damaged ? Arrival::Outcome::damaged_piece
                                                                           : Arrival::Outcome::missing_pack,
                                      piece - firsts_[route_of_[piece]]};
      }
      settle(piece);
    };
    reader_for(routes_).read(call_, backend, take, fail);
  }

  std::vector<Arrival> arrivals;

 private:
  /// Whoever accounts for a route's last piece has the route to itself.
  void settle(std::size_t piece) {
    const std::size_t route = route_of_[piece];
    if (--awaited_[route] > 0) return;
    const auto bytes = std::span(bytes_).subspan(firsts_[route], routes_[route].pieces.size());
    call_.context().throw_if_cancelled();
    if (arrivals[route].outcome == Arrival::Outcome::taken) arrivals[route].outcome = assemble(route, bytes);
    std::ranges::fill(bytes, nullptr);
  }

  Arrival::Outcome assemble(std::size_t route, std::span<PieceReader::Bytes> bytes) const {
    const std::vector<Piece>& pieces = routes_[route].pieces;
    const Piece& deepest = pieces.back();
    const bool starts_raw = deepest.form == coding::Form::raw;
    const PieceReader::Bytes memory = starts_raw
                                          ? std::move(bytes.back())
                                          : std::make_unique_for_overwrite<std::byte[]>(deepest.raw_length);
    const std::span chunk(memory.get(), deepest.raw_length);
    // The host's chunk may only look like the base, which the result's hash will show.
    if (deepest.is_delta() && !local_->read(deepest.base.digest, chunk)) return Arrival::Outcome::wrong_base;
    bool sound = true;
    for (std::size_t i = pieces.size() - (starts_raw ? 1 : 0); sound && i-- > 0;) {
      sound = coding::decode({bytes[i].get(), pieces[i].length},
                             pieces[i].is_delta() ? chunk : std::span<std::byte>(), chunk);
    }
    if (sound && Sha256::of(chunk) == pieces[0].hash && take_(route, chunk)) return Arrival::Outcome::taken;
    return deepest.is_delta() ? Arrival::Outcome::wrong_base : Arrival::Outcome::wrong_chunk;
  }

  const Call& call_;
  const std::span<const Route> routes_;
  LocalChunks* const local_;
  const Take& take_;
  /// The pieces of all routes are numbered in order.
  std::vector<std::size_t> firsts_;
  std::vector<std::size_t> route_of_;
  std::vector<PieceReader::Bytes> bytes_;
  std::vector<std::atomic<std::size_t>> awaited_;
  /// Guards `arrivals` against two pieces of one route that fail at once.
  std::mutex mutex_;
};

}  // namespace

std::vector<Arrival> download(const Call& call, Backend& backend, std::span<const Route> routes,
                              LocalChunks* local,
                              const std::function<bool(std::size_t, std::span<const std::byte>)>& take) {
  Download work(call, routes, local, take);
  work.run(backend);
  return std::move(work.arrivals);
}

}  // namespace mstore::remote
