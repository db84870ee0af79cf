#include "sharded/save.hpp"

#include "base/report.hpp"
#include "model/description_builder.hpp"
#include "sharded/rounds.hpp"
#include "sharded/survey.hpp"
#include "store/transaction.hpp"

namespace mstore::sharded {
namespace {

constexpr int most_passes = 10;

void put_texts(WireWriter& out, const std::vector<std::string>& texts) {
  out.put<std::uint64_t>(texts.size());
  for (const std::string& text : texts) out.put_text(text);
}

std::vector<std::string> get_texts(WireReader& in) {
  std::vector<std::string> texts(in.get<std::uint64_t>());
  for (std::string& text : texts) text = in.get_text();
  return texts;
}

class Coordinator {
 public:
  Coordinator(Target& target, const Request& request, std::uint32_t ranks)
      : target_(target), request_(request), ranks_(ranks), builder_(request.attachments) {
    check_commit(request.name, request.options);
  }

  void take_offer(std::uint32_t rank, std::string_view message) {
    WireReader in(message);
    if (const std::string_view name = in.get_text(); name != request_.name) {
      throw ArgumentError(cat("rank ", rank, " saves ", quote(name), ", and rank 0 ", quote(request_.name),
                              "; together they make one version, so give them one name"));
    }
    survey_.add(rank, in);
  }

  /// The attached files join `tensors`, which are this rank's.
  void plan(std::vector<TensorView>& tensors) {
    const Value tree = survey_.tree();
    std::vector<Sharding> storages;
    for (const StorageData& storage : builder_.set_root(tree))
      storages.push_back(Survey::take_sharding(storage));
    for (const StorageData& file : builder_.finish()) {
      const auto size = static_cast<std::int64_t>(file.size);
      Sharding& sharding = storages.emplace_back(Sharding{DType::uint8, file.size});
      if (size > 0) sharding.add({0, static_cast<std::uint32_t>(tensors.size())}, Dims{size, 0, size});
      tensors.push_back(TensorView::borrow(file.address, DType::uint8, {size}));
    }
    disputed_ = survey_.disputed();
    survey_ = {};

    std::uint64_t bytes = 0;
    for (const Sharding& storage : storages) bytes += storage.size;
    const Shares shares = Shares::deal(storages, ranks_, target_.allowance(bytes));
    orders_ = draw_up_orders(storages, shares, ranks_);
    briefing_ = target_.open(request_.name, request_.options, shares.chunks.size());
  }

  /// Once for each rank.
  std::string instruct(std::uint32_t rank) {
    WireWriter out;
    out.put_text(briefing_);
    orders_[rank].encode(out);
    orders_[rank] = {.numbers = std::move(orders_[rank].numbers)};
    return out.take();
  }

  void take_report(std::uint32_t rank, std::string_view message) {
    WireReader in(message);
    if (!orders_[rank].numbers.empty()) target_.take_report(orders_[rank].numbers, in);
  }

  /// Empty if the ranks must go through their chunks again.
  std::string commit() {
    const std::optional<Version> version = target_.commit(builder_.description());
    if (!version && ++passes_ == most_passes) {
      throw ConflictError(cat("gc took chunks of ", quote(request_.name), " ", most_passes,
                              " times while it was saved; run gc less often, or with a longer grace"));
    }
    if (!version) return {};
    WireWriter out;
    out.put(version->number);
    out.put_text(version->id);
    put_texts(out, version->tags);
    out.put(version->created);
    out.put(version->bytes_added);
    put_texts(out, disputed_);
    return out.take();
  }

 private:
  Target& target_;
  const Request& request_;
  const std::uint32_t ranks_;
  Survey survey_;
  DescriptionBuilder builder_;
  std::vector<std::string> disputed_;
  std::vector<Orders> orders_;
  std::string briefing_;
  int passes_ = 0;
};

Version read_verdict(const std::string& name, std::string_view verdict) {
  WireReader in(verdict);
  Version version{name,
                  in.get<std::uint64_t>(),
                  std::string(in.get_text()),
                  get_texts(in),
                  in.get<std::chrono::system_clock::time_point>(),
                  in.get<std::uint64_t>()};
  if (const std::vector<std::string> disputed = get_texts(in); !disputed.empty()) {
    report_warning(cat("the ranks differ in ", quote_some(disputed), ", and ", quote(version.ref()),
                       " has one rank's alone; to keep each rank's, put the rank in the key"));
  }
  return version;
}

}  // namespace

Version save(Link& link, Target& target, const Request& request) {
  Party party(link);
  std::optional<Coordinator> coordinator;
  if (party.is_coordinator()) party.attempt([&] { coordinator.emplace(target, request, link.ranks); });

  std::vector<TensorView> tensors;
  party.gather(
      [&] {
        WireWriter out;
        out.put_text(request.name);
        Offer::encode(out, request.holdings, tensors);
        return out.take();
      },
      [&](std::uint32_t rank, std::string_view offer) { coordinator->take_offer(rank, offer); });
  if (coordinator) party.attempt([&] { coordinator->plan(tensors); });
  const std::string instructions =
      party.scatter([&](std::uint32_t rank) { return coordinator->instruct(rank); });
  WireReader in(instructions);
  const std::string_view briefing = in.get_text();
  const Orders orders = Orders::decode(in);

  std::string verdict;
  while (verdict.empty()) {
    if (!orders.chunks.empty()) party.attempt([&] { target.join(briefing, orders.bytes_to_store()); });
    carry_out(orders, tensors, link.rank, party, target);
    party.gather(
        [&] {
          WireWriter out;
          if (!orders.chunks.empty()) target.report(out);
          return out.take();
        },
        [&](std::uint32_t rank, std::string_view report) { coordinator->take_report(rank, report); });
    if (coordinator) party.attempt([&] { verdict = coordinator->commit(); });
    verdict = party.scatter([&](std::uint32_t) { return verdict; });
  }
  return read_verdict(request.name, verdict);
}

void withdraw(Link& link, const std::string& cause) {
  Party party(link);
  party.gather([&]() -> std::string { throw Error(cause); }, nullptr);
  try {
    party.scatter(nullptr);
  } catch (const Error&) {
    // It is the caller's own cause.
  }
}

}  // namespace mstore::sharded
