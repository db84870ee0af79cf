#include "transfer/likeness.hpp"

#include <algorithm>

#include "coding/coding.hpp"

namespace mstore {

SampledModel::SampledModel(std::shared_ptr<const StoredModel> model) : model_(std::move(model)) {
  const Description& description = model_->description();
  dtypes_.resize(description.storages.size(), DType::uint8);
  names_.resize(description.storages.size());
  for (std::size_t i = description.tensors.size(); i-- > 0;) {
    const TensorRecord tensor = description.tensor(i);
    dtypes_[tensor.storage] = tensor.dtype;
    names_[tensor.storage] = description.name(tensor.first_entry);
  }
  for (const fb::File& file : description.files) names_.at(file.storage()) = description.file_name(file);
  for (std::uint32_t storage = 0; storage < dtypes_.size(); ++storage) {
    by_name_.emplace(names_[storage], storage);
    by_kind_[{dtypes_[storage], description.storage(storage).size()}].push_back(storage);
  }
}

std::optional<std::uint32_t> SampledModel::namesake_of(const SampledModel& other,
                                                       std::uint32_t storage) const {
  const auto found = by_name_.find(other.names_[storage]);
  if (found == by_name_.end() || dtype(found->second) != other.dtype(storage)) return {};
  return found->second;
}

std::span<const std::uint32_t> SampledModel::storages_like(const SampledModel& other,
                                                           std::uint32_t storage) const {
  const auto found = by_kind_.find({other.dtype(storage), other.size(storage)});
  return found != by_kind_.end() ? found->second : std::span<const std::uint32_t>();
}

std::span<const std::byte> SampledModel::sample(std::uint32_t storage) {
  const auto [known, fresh] = samples_.try_emplace(storage);
  std::vector<std::byte>& bytes = known->second;
  if (!fresh || size(storage) == 0) return bytes;
  try {
    const ChunkRecord chunk = model_->chunk(model_->description().storage(storage), 0);
    bytes.resize(std::min<std::size_t>(coding::sample_size, chunk.length));
    // The middle, since the first rows of an embedding are often unused.
    const std::uint64_t offset = round_down((chunk.length - bytes.size()) / 2, chunk_alignment);
    if (!chunk.zero()) model_->segments()[chunk.segment].read(chunk.offset + offset, bytes);
  } catch (const Error&) {
    bytes.clear();
  }
  return bytes;
}

double SampledModel::distance(std::uint32_t storage, SampledModel& other, std::uint32_t others) {
  constexpr std::size_t most_samples = 16384;
  for (SampledModel* each : {this, &other}) {
    if (each->samples_.size() >= most_samples) each->samples_.clear();
  }
  const std::span<const std::byte> ours = sample(storage);
  const std::span<const std::byte> theirs = other.sample(others);
  return ours.empty() || ours.size() != theirs.size() ? 1 : coding::distance(dtype(storage), ours, theirs);
}

std::optional<Pairing::Match> Pairing::match(std::uint32_t storage) {
  // Enough for the layers of one size in any model; a mixture's experts are found as neighbours.
  constexpr std::size_t most_compared = 1024;
  const auto is_related = [](const std::optional<Match>& match) {
    return match && match->distance < coding::related_distance;
  };
  std::optional<Match> namesake;
  if (const std::optional<std::uint32_t> found = base_.namesake_of(model_, storage))
    namesake = {*found, model_.distance(storage, base_, *found)};

  std::optional<Match> best = namesake;
  const std::span<const std::uint32_t> alike = base_.storages_like(model_, storage);
  const auto next = static_cast<std::size_t>(std::ranges::upper_bound(alike, last_match_) - alike.begin());
  for (std::size_t i = 0; !is_related(namesake) && i < std::min(alike.size(), most_compared); ++i) {
    if (i > 0 && --comparisons_left_ < 0) break;
    const std::uint32_t other = alike[(next + i) % alike.size()];
    const Match candidate{other, model_.distance(storage, base_, other)};
    if (!best || candidate.distance < best->distance) best = candidate;
    // Few strangers come this near, but tensors of one model can be related to each other.
    if (i == 0 && alike.size() > 64 && is_related(candidate)) break;
  }
  if (!is_related(best)) return namesake;
  last_match_ = best->storage;
  return best;
}

double Pairing::mean_distance(std::size_t probes) {
  const auto count = static_cast<std::uint32_t>(model_.model().description().storages.size());
  std::uint64_t total = 0;
  for (std::uint32_t storage = 0; storage < count; ++storage) total += model_.size(storage);
  double sum = 0;
  // At even steps through the bytes, so that large tensors count for more.
  std::uint32_t storage = 0;
  std::uint64_t passed = 0;
  for (std::size_t i = 0; total > 0 && i < probes; ++i) {
    while (passed + model_.size(storage) <= total / (2 * probes) * (2 * i + 1))
      passed += model_.size(storage++);
    const double found = match(storage).value_or(Match()).distance;
    sum += found < coding::related_distance ? found : 1;
  }
  return total > 0 ? sum / static_cast<double>(probes) : 1;
}

}  // namespace mstore
