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

/// Ranks work their orders out alone, so these fit only if they run the same code.
void put_heading(WireWriter& out, const Request& request) {
  out.put_text(MSTORE_VERSION);
  out.put_text(request.name);
}

void check_heading(WireReader& in, std::uint32_t sender, std::uint32_t rank, const Request& request) {
  if (const std::string_view release = in.get_text(); release != MSTORE_VERSION) {
    throw ArgumentError(cat("rank ", sender, " runs mstore ", quote(release), ", and rank ", rank, " ",
                            quote(MSTORE_VERSION), "; install one release for all ranks"));
  }
  if (const std::string_view name = in.get_text(); name != request.name) {
    throw ArgumentError(cat("rank ", sender, " saves ", quote(name), ", and rank ", rank, " ",
                            quote(request.name), "; together they make one version, so give them one name"));
  }
}

class Coordinator {
 public:
  Coordinator(Target& target, const Request& request)
      : target_(target), request_(request), builder_(request.attachments) {
    check_commit(request.name, request.options);
  }

  /// The attached files join this rank's own shards.
  std::string plan(Survey survey, OwnShards& own) {
    const Value tree = survey.tree();
    Plan plan = survey.plan(builder_.set_root(tree));
    for (const StorageData& file : builder_.finish()) {
      const auto size = static_cast<std::int64_t>(file.size);
      const std::string key = OwnShards::key({}, plan.storages.size());
      const Dims box{size, 0, size};
      plan.storages.push_back({key, DType::uint8, static_cast<std::uint32_t>(plan.shardings.size())});
      plan.shardings.push_back(size > 0 ? Sharding({0}, box) : Sharding({}, {}));
      own.add(key, box, TensorView::borrow(file.address, DType::uint8, {size}));
    }
    plan.allowance = target_.allowance(plan.bytes());
    disputed_ = survey.disputed();
    WireWriter out;
    plan.encode(out);
    return out.take();
  }

  void take_report(std::string_view message) {
    WireReader in(message);
    const auto numbers = in.get_list<std::uint32_t>();
    if (!numbers.empty()) target_.take_report(numbers, in);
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
  DescriptionBuilder builder_;
  std::vector<std::string> disputed_;
  int passes_ = 0;
};

/// The coordinator's has every rank.
Survey survey_ranks(Party& party, std::uint32_t rank, const Request& request, OwnShards& own) {
  Survey survey;
  party.attempt([&] { survey.add(rank, request.holdings, own); });
  party.reduce(
      [&](std::uint32_t sender, std::string_view message) {
        WireReader in(message);
        check_heading(in, sender, rank, request);
        survey.merge(in);
      },
      [&] {
        WireWriter out;
        put_heading(out, request);
        survey.encode(out);
        return out.take();
      });
  return survey;
}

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
  if (party.is_coordinator()) party.attempt([&] { coordinator.emplace(target, request); });

  OwnShards own;
  Survey survey = survey_ranks(party, link.rank, request, own);
  std::string message;
  if (coordinator) party.attempt([&] { message = coordinator->plan(std::move(survey), own); });
  survey = {};
  message = party.broadcast(std::move(message));

  Plan plan;
  Orders orders;
  party.attempt([&] {
    WireReader in(message);
    plan = Plan::decode(in);
    orders = draw_up_orders(plan, link.rank, link.ranks, [&](const Plan::Storage& storage, DimsView box) {
      return own.find(storage.key, box);
    });
  });
  // No round begins unless every rank has its orders.
  party.gather([] { return std::string(); }, [](std::string_view) {});
  std::string briefing;
  if (coordinator)
    party.attempt([&] { briefing = target.open(request.name, request.options, plan.chunks()); });
  briefing = party.announce(briefing);

  std::string verdict;
  while (verdict.empty()) {
    if (!orders.chunks.empty()) party.attempt([&] { target.join(briefing, orders.bytes_to_store()); });
    carry_out(orders, link.rank, party, target);
    party.gather(
        [&] {
          WireWriter out;
          out.put_list(orders.numbers);
          if (!orders.chunks.empty()) target.report(out);
          return out.take();
        },
        [&](std::string_view report) { coordinator->take_report(report); });
    if (coordinator) party.attempt([&] { verdict = coordinator->commit(); });
    verdict = party.announce(verdict);
  }
  return read_verdict(request.name, verdict);
}

void withdraw(Link& link, const std::string& cause) {
  Party party(link);
  party.attempt([&] { throw Error(cause); });
  party.reduce(nullptr, nullptr);
  party.broadcast({});
  party.gather(nullptr, nullptr);
  try {
    party.announce({});
  } catch (const Error&) {
    // It is the caller's own cause.
  }
}

}  // namespace mstore::sharded
