#include "remote_support.hpp"

#include <cstring>
#include <random>

namespace mstore::test {
namespace {

[[noreturn]] void fail_request() {
  throw RemoteError("the test failed this request", 500, "InternalError");
}

void finish_request(Fault fault) {
  if (fault == Fault::lost_answer || fault == Fault::cut_body) fail_request();
}

}  // namespace

void Meddler::before(const std::string& verb, const std::string& prefix, std::function<void()> action) {
  decide = [=, action = std::move(action)](const Request& request) mutable {
    const QuickDisk on_this_thread;
    if (action && request.is(verb, prefix)) std::exchange(action, nullptr)();
    return Fault::none;
  };
}

Fault Meddler::begin(const net::Call& call, const Request& request) {
  std::unique_lock lock(mutex_);
  const Fault fault = decide ? decide(request) : Fault::none;
  lock.unlock();
  if (fault == Fault::error) fail_request();
  if (fault != Fault::stall) return fault;
  is_stalled = true;
  call.pause(std::chrono::minutes(1));
  throw std::logic_error("nothing stopped the stalled request");
}

remote::Got Meddler::get(const net::Call& call, const remote::Get& request) {
  const Fault fault = begin(call, {"get", request.key});
  remote::Get passed = request;
  passed.receive = [&](std::span<const std::byte> part) {
    bytes_read += part.size();
    if (fault == Fault::none) return request.receive(part);
    std::vector<std::byte> copy(part.begin(), part.end());
    if (fault == Fault::wrong_body && !copy.empty()) copy[copy.size() / 2] ^= std::byte{1};
    request.receive(std::span(copy).first(fault == Fault::cut_body ? copy.size() / 2 : copy.size()));
    if (fault == Fault::cut_body) fail_request();
  };
  remote::Got got = inner_->get(call, passed);
  finish_request(fault);
  return got;
}

void Meddler::put(const net::Call& call, const std::string& key, std::span<const std::byte> bytes,
                  const std::function<void(std::int64_t)>& on_sent) {
  const Fault fault = begin(call, {"put", key});
  // As a folder is left when its writer is killed.
  inner_->put(call, key, fault == Fault::cut_body ? bytes.first(bytes.size() / 2) : bytes, on_sent);
  bytes_written += bytes.size();
  finish_request(fault);
}

std::optional<std::string> Meddler::put_if(const net::Call& call, const std::string& key,
                                           std::span<const std::byte> bytes, const std::string& tag) {
  const Fault fault = begin(call, {"put_if", key});
  std::optional<std::string> result = inner_->put_if(call, key, bytes, tag);
  finish_request(fault);
  return fault == Fault::echo ? std::nullopt : result;
}

void Meddler::list(const net::Call& call, const std::string& folder,
                   const std::function<void(const remote::Listed&)>& visit) {
  const Fault fault = begin(call, {"list", folder});
  inner_->list(call, folder, visit);
  finish_request(fault);
}

void Meddler::remove(const net::Call& call, std::span<const std::string> keys) {
  const Fault fault = begin(call, {"remove", keys.front()});
  inner_->remove(call, fault == Fault::cut_body ? keys.first((keys.size() + 1) / 2) : keys);
  finish_request(fault);
}

TransferReport WithRemote::publish(const std::string& name, const Value& tree,
                                   const PushOptions& options) const {
  return store.push(bucket, {store.save(name, tree)}, options);
}

Value WithRemote::pulled(const Ref& ref) {
  const Store host = new_store();
  return host.load(host.pull(Remote(folder), {ref}).versions.at(0), {.verify = true});
}

TensorView dense_noise(std::uint64_t seed, std::int64_t size) {
  TensorView tensor = TensorView::zeros(DType::uint8, {size});
  std::byte* const out = tensor.buffer().data;
  std::uint64_t state = (seed + 1) * 0x9e3779b97f4a7c15;
  for (std::int64_t at = 0; at < size; at += 8) {
    state = (state ^ (state >> 29)) * 0xbf58476d1ce4e5b9 + 1;
    std::memcpy(out + at, &state, static_cast<std::size_t>(size - at < 8 ? size - at : 8));
  }
  return tensor;
}

TensorView weights(std::uint64_t seed, std::int64_t count) {
  const TensorView bits = dense_noise(seed, 2 * count);
  auto* const values = reinterpret_cast<std::uint16_t*>(bits.buffer().data);
  // A random sign and mantissa, under one of eight exponents.
  for (std::int64_t i = 0; i < count; ++i) values[i] = (values[i] & 0x83ff) | 0x3800;
  return {bits.buffer(), 0, DType::bfloat16, {count}};
}

TensorView stepped(const TensorView& tensor, std::uint64_t seed, std::uint64_t period, unsigned reach) {
  TensorView next = tensor.clone();
  auto* const values = reinterpret_cast<std::uint16_t*>(next.buffer().data);
  std::minstd_rand random(static_cast<std::uint32_t>(seed + 1));
  for (std::uint64_t i = random() % period, size = next.size(); i < size; i += period)
    values[i] = static_cast<std::uint16_t>(values[i] + 1 + random() % reach);
  return next;
}

TensorView look_alike(bool second) {
  // XXH3 adds each word, and the product of its halves after a fixed mask. Where a masked low half is zero,
  // two high halves can trade amounts.
  std::vector<std::uint32_t> values(1024);
  values[0] = 0x396cfeb8;
  values[16] = 0x2c81017c;
  values[1] = second ? 5 : 3;
  values[17] = second ? 5 : 7;
  return TensorView::of(std::move(values), {1024});
}

std::uint64_t bytes_under(const fs::path& folder) {
  std::uint64_t total = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder))
    total += entry.is_regular_file() ? entry.file_size() : 0;
  return total;
}

std::vector<std::uint64_t> numbers_of(const std::vector<Version>& versions) {
  std::vector<std::uint64_t> numbers;
  numbers.reserve(versions.size());
  for (const Version& version : versions) numbers.push_back(version.number);
  return numbers;
}

}  // namespace mstore::test
