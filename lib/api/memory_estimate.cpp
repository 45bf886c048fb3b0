// Follows what the shipped sharding plugins allocate. docs/architecture.md has their table.
#include <map>

#include "config/nvme_keys.hpp"
#include "drawbar/memory.hpp"

namespace drawbar {
namespace {

// The largest buckets on a CPU, and how many are reduced at once.
constexpr int64_t elements_in_flight = int64_t{3} << 21;

int64_t gathered_bytes(const ParameterBytes& bytes) {
  return bytes.weight + (bytes.compute != bytes.weight ? bytes.compute : 0);
}

int ranks_of(const Config& resolved) {
  const auto number = [&](const char* key) { return resolved.get<int64_t>(key).value(); };
  return static_cast<int>(number("train_batch_size") / number("train_micro_batch_size_per_gpu") /
                          number("gradient_accumulation_steps"));
}

class Estimator {
 public:
  Estimator(const ResolvedConfig& resolved, const EstimateOptions& options, bool is_mixed)
      : resolved_(&resolved),
        config_(resolved.config()),
        bytes_(resolved.parameter_bytes()),
        ranks_(ranks_of(config_)),
        is_mixed_(is_mixed),
        stage_(options.stage.value_or(config_.get<int64_t>("zero_optimization.stage").value_or(0))),
        persistence_threshold_(config_.get<int64_t>("sharding.params.param_persistence_threshold").value_or(100'000)),
        has_state_disk_(config_.has("zero_optimization.offload_optimizer")),
        has_weight_disk_(config_.has("zero_optimization.offload_param") && stage_ == 3) {}

  void add(const ParameterShape& parameter) {
    const int64_t count = c10::multiply_integers(parameter.shape);
    const int replicas = parameter.replicas.value_or(ranks_);
    if (replicas < 1) throw InputError("estimate_memory: a parameter needs at least 1 replica");
    const auto own = static_cast<int64_t>(c10::elementSize(parameter.type));
    const bool keeps_type = is_mixed_ && (own > 2 || (parameter.is_frozen && bytes_.weight > 2));
    const ParameterBytes bytes = keeps_type ? ParameterBytes{own, own, own} : bytes_;
    if (stage_ == 3 && parameter.unit && count > persistence_threshold_) {
      (has_weight_disk_ ? sum_.disk : sum_.weights) += count * bytes.weight / replicas;
      units_[*parameter.unit] += count;
    } else {
      sum_.weights += count * (parameter.is_frozen ? bytes.compute : gathered_bytes(bytes));
    }
    if (parameter.is_frozen) return;

    largest_trained_ = std::max(largest_trained_, count);
    trained_ += count;
    if (stage_ < 2) sum_.gradients += count * bytes.gradient;
    if (stage_ >= 2 || (stage_ == 1 && has_state_disk_))
      (has_state_disk_ ? sum_.disk : sum_.gradients) += count * bytes.gradient / replicas;

    const StateBytes state = resolved_->state_bytes(parameter.name, parameter.shape);
    // The slots of whole tensors are shared out at every stage.
    const int sharers = stage_ == 0 && state.gathered == 0 ? 1 : replicas;
    const int64_t on_disk = has_state_disk_ ? state.offloadable : 0;
    sum_.disk += on_disk / sharers;
    sum_.optimizer += ((state.sharded - on_disk) / sharers) + state.replicated;
    largest_gathered_ = std::max(largest_gathered_, state.gathered);
  }

  MemoryEstimate total() const {
    MemoryEstimate all = sum_;
    // The unit in use, and the next one.
    std::vector<int64_t> sizes{0, 0};
    for (const auto& [unit, size] : units_) sizes.push_back(size);
    std::ranges::sort(sizes, std::greater());
    const int64_t prefetched = config_.get<int64_t>("sharding.params.prefetch_bucket_size").value_or(50'000'000);
    all.weights += (sizes[0] * gathered_bytes(bytes_)) + (sizes[1] <= prefetched ? sizes[1] * bytes_.weight : 0);
    all.gradients +=
        (largest_trained_ * bytes_.compute) + (std::min(trained_ / 2, elements_in_flight) * bytes_.gradient);
    // Beside a gathered tensor, a plugin has copies of its own.
    all.optimizer += 2 * largest_gathered_;
    if (has_state_disk_) all.optimizer += 2 * int64_t{config::nvme_buffer_count} * config::nvme_buffer_bytes;
    return all;
  }

 private:
  const ResolvedConfig* resolved_;
  Config config_;
  ParameterBytes bytes_;
  int ranks_;
  bool is_mixed_;
  int64_t stage_;
  int64_t persistence_threshold_;
  bool has_state_disk_;
  bool has_weight_disk_;

  MemoryEstimate sum_;
  std::map<int, int64_t> units_;  // their sharded elements
  int64_t trained_ = 0;
  int64_t largest_trained_ = 0;
  int64_t largest_gathered_ = 0;
};

}  // namespace

MemoryEstimate estimate_memory(const ResolvedConfig& config, const std::vector<ParameterShape>& parameters,
                               const EstimateOptions& options) {
  const auto is_wide = [](const ParameterShape& parameter) { return c10::elementSize(parameter.type) > 2; };
  const bool is_mixed = std::ranges::any_of(parameters, is_wide) && !std::ranges::all_of(parameters, is_wide);
  Estimator estimator(config, options, options.keeps_mixed_types && is_mixed);
  for (const ParameterShape& parameter : parameters) estimator.add(parameter);
  return estimator.total();
}

}  // namespace drawbar
