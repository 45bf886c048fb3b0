// Follows what the shipped sharding plugins allocate. docs/architecture.md has their table.
#include <map>

#include "api/state_bytes.hpp"
#include "base/access.hpp"
#include "config/nvme_keys.hpp"
#include "drawbar/memory.hpp"
#include "engine/parameters.hpp"
#include "tensor/buffer.hpp"

namespace drawbar {
namespace {

// The largest buckets, and how many are reduced at once.
constexpr int64_t elements_in_flight_on_cpu = int64_t{3} << 21;
constexpr int64_t elements_in_flight_on_gpu = int64_t{3} << 25;

// On a CPU, what is offloaded to "cpu" stays where it is.
bool leaves_the_device(const Config& config, const std::string& block) {
  const auto place = config.get<std::string>("zero_optimization." + block + ".device");
  return place == "nvme" || (place == "cpu" && config.get<std::string>("device") == "cuda");
}

int64_t bytes_of(at::ScalarType type) { return static_cast<int64_t>(c10::elementSize(type)); }

// A model that computes in another dtype than the stored one has a copy of the weight.
int64_t gathered_bytes(const engine::Dtypes& dtypes) {
  return bytes_of(dtypes.stored) + (dtypes.compute != dtypes.stored ? bytes_of(dtypes.compute) : 0);
}

class Estimator {
 public:
  Estimator(const ResolvedConfig& resolved, const EstimateOptions& options, bool has_16_bit)
      : settings_(&Access::settings_of(resolved)),
        config_(resolved.config()),
        precision_(settings_->precision),
        ranks_(settings_->ranks),
        shard_size_(config_.get<int64_t>("sharding.params.shard_size").value_or(0)),
        has_16_bit_(has_16_bit),
        stage_(options.stage.value_or(config_.get<int64_t>("zero_optimization.stage").value_or(0))),
        persistence_threshold_(config_.get<int64_t>("sharding.params.param_persistence_threshold").value_or(100'000)),
        has_state_disk_(leaves_the_device(config_, "offload_optimizer")),
        has_weight_disk_(leaves_the_device(config_, "offload_param") && stage_ == 3) {}

  void add(const ParameterShape& parameter) {
    const int64_t count = c10::multiply_integers(parameter.shape);
    const int replicas = parameter.replicas.value_or(ranks_);
    if (replicas < 1) throw InputError("estimate_memory: a parameter needs at least 1 replica");
    // Under hybrid sharding, only the replicas within one group share out the weights and the gradients.
    const int64_t keepers =
        shard_size_ > 1 ? std::clamp<int64_t>(shard_size_ * replicas / ranks_, 1, replicas) : replicas;
    const engine::Dtypes dtypes = dtypes_of(parameter);
    if (stage_ == 3 && parameter.unit && count > persistence_threshold_) {
      (has_weight_disk_ ? sum_.disk : sum_.weights) += count * bytes_of(dtypes.stored) / keepers;
      UnitSize& unit = units_[*parameter.unit];
      unit.elements += count;
      unit.stored_bytes += count * bytes_of(dtypes.stored);
      unit.gathered_bytes += count * gathered_bytes(dtypes);
    } else {
      sum_.weights += count * (parameter.is_frozen ? bytes_of(dtypes.compute) : gathered_bytes(dtypes));
    }
    if (parameter.is_frozen || parameter.is_packed) return;

    const drawbar_types types = precision_.types_for(tensor::abi_type(dtypes.stored), {DRAWBAR_CPU, 0});
    const int64_t gradient_bytes = count * drawbar_type_bytes(types.accumulation);
    largest_gradient_ = std::max(largest_gradient_, count * bytes_of(dtypes.compute));
    trained_[types.weight] += count;
    if (stage_ < 2) sum_.gradients += gradient_bytes;
    if (stage_ >= 2 || (stage_ == 1 && has_state_disk_))
      (has_state_disk_ ? sum_.disk : sum_.gradients) += gradient_bytes / keepers;

    const StateBytes state = state_bytes_of(*settings_, parameter.name, parameter.shape, types);
    // The slots of whole tensors are shared out at every stage.
    const int sharers = stage_ == 0 && state.gathered == 0 ? 1 : replicas;
    const int64_t on_disk = has_state_disk_ ? state.offloadable : 0;
    sum_.disk += on_disk / sharers;
    sum_.optimizer += ((state.sharded - on_disk) / sharers) + state.replicated;
    largest_gathered_ = std::max(largest_gathered_, state.gathered);
  }

  MemoryEstimate total() const {
    MemoryEstimate all = sum_;
    // The unit in use is gathered, and the next one is prefetched.
    std::vector<UnitSize> sizes(2);
    for (const auto& [unit, size] : units_) sizes.push_back(size);
    std::ranges::sort(sizes, std::greater(), &UnitSize::gathered_bytes);
    const int64_t prefetched = config_.get<int64_t>("sharding.params.prefetch_bucket_size").value_or(50'000'000);
    all.weights += sizes[0].gathered_bytes + (sizes[1].elements <= prefetched ? sizes[1].stored_bytes : 0);
    all.largest_gradient = largest_gradient_;
    all.gradients += largest_gradient_ + buffered_gradient_bytes();
    // A plugin such as Muon makes working copies of a gathered tensor.
    all.optimizer += 2 * largest_gathered_;
    if (has_state_disk_) all.optimizer += 2 * int64_t{config::nvme_buffer_count} * config::nvme_buffer_bytes;
    return all;
  }

 private:
  struct UnitSize {
    int64_t elements = 0;
    int64_t stored_bytes = 0;
    int64_t gathered_bytes = 0;
  };

  engine::Dtypes dtypes_of(const ParameterShape& parameter) const {
    if (parameter.is_packed) return {parameter.type, parameter.type};
    return engine::choose_dtypes(parameter.type, parameter.is_frozen ? engine::Role::frozen : engine::Role::trainable,
                                 precision_.types({DRAWBAR_CPU, 0}), has_16_bit_);
  }

  // The most common dtype has a few buckets in flight. The gradients of the others wait for the end of backward.
  int64_t buffered_gradient_bytes() const {
    const auto largest = std::ranges::max_element(trained_, {}, [](const auto& entry) { return entry.second; });
    const bool is_on_gpu = config_.get<std::string>("device") == "cuda";
    const int64_t elements_in_flight = is_on_gpu ? elements_in_flight_on_gpu : elements_in_flight_on_cpu;
    int64_t bytes = 0;
    for (const auto& [weight, count] : trained_) {
      const int64_t elements = weight == largest->first ? std::min(count / 2, elements_in_flight) : count;
      bytes += elements * drawbar_type_bytes(precision_.types_for(weight, {DRAWBAR_CPU, 0}).accumulation);
    }
    return bytes;
  }

  const config::Settings* settings_;
  Config config_;
  host::Precision precision_;
  int ranks_;
  int64_t shard_size_;
  bool has_16_bit_;
  int64_t stage_;
  int64_t persistence_threshold_;
  bool has_state_disk_;
  bool has_weight_disk_;

  MemoryEstimate sum_;
  std::map<int, UnitSize> units_;            // of their sharded parameters
  std::map<drawbar_type, int64_t> trained_;  // elements, by their dtype
  int64_t largest_gradient_ = 0;
  int64_t largest_gathered_ = 0;
};

}  // namespace

MemoryEstimate estimate_memory(const ResolvedConfig& config, const std::vector<ParameterShape>& parameters,
                               const EstimateOptions& options) {
  const auto is_16_bit = [](const ParameterShape& one) { return engine::is_16_bit(one.type) && !one.is_packed; };
  Estimator estimator(config, options, std::ranges::any_of(parameters, is_16_bit));
  for (const ParameterShape& parameter : parameters) estimator.add(parameter);
  return estimator.total();
}

}  // namespace drawbar
