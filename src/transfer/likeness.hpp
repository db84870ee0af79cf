#pragma once

#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "arena/stored_model.hpp"

// Which storages of two models are alike, judged by small samples of their values.
namespace mstore {

/// A model's storages, with a sample of each, which is read when first needed. For one thread at a time.
class SampledModel {
 public:
  explicit SampledModel(std::shared_ptr<const StoredModel> model);

  const StoredModel& model() const { return *model_; }
  /// That of its first tensor; `uint8` for a file.
  DType dtype(std::uint32_t storage) const { return dtypes_[storage]; }
  std::uint64_t size(std::uint32_t storage) const { return model_->description().storages[storage].size(); }

  /// The storage of the other's first tensor or file, by its name.
  std::optional<std::uint32_t> namesake_of(const SampledModel& other, std::uint32_t storage) const;
  /// In order.
  std::span<const std::uint32_t> storages_like(const SampledModel& other, std::uint32_t storage) const;
  /// As `coding::distance`; 1 if either cannot be read.
  double distance(std::uint32_t storage, SampledModel& other, std::uint32_t others);

 private:
  std::span<const std::byte> sample(std::uint32_t storage);

  std::shared_ptr<const StoredModel> model_;
  std::vector<DType> dtypes_;
  std::vector<std::string_view> names_;
  std::unordered_map<std::string_view, std::uint32_t> by_name_;
  std::map<std::pair<DType, std::uint64_t>, std::vector<std::uint32_t>> by_kind_;
  std::unordered_map<std::uint32_t, std::vector<std::byte>> samples_;
};

/// Finds the storage of a base that each of a model's is best coded against, even if it has been renamed or
/// moved. The work is bounded, however many storages are of one size.
class Pairing {
 public:
  /// Both must outlive it. Once it has made `comparisons`, it tries only namesakes and neighbours.
  Pairing(SampledModel& model, SampledModel& base, std::int64_t comparisons = 100'000)
      : model_(model), base_(base), comparisons_left_(comparisons) {}

  struct Match {
    std::uint32_t storage = 0;
    double distance = 1;
  };
  std::optional<Match> match(std::uint32_t storage);

  /// The mean distance of a few storages from all over the model, up to `probes` of them.
  double mean_distance(std::size_t probes);

 private:
  SampledModel& model_;
  SampledModel& base_;
  /// Neighbours in one model are mostly neighbours in the other.
  std::uint32_t last_match_ = 0;
  std::int64_t comparisons_left_;
};

}  // namespace mstore
