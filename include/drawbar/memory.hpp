// For a model that may not fit: what it will take, and a place for its first values.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "drawbar/config.hpp"
#include "drawbar/resolved_config.hpp"

namespace drawbar {

struct ParameterShape {
  std::string name;
  std::vector<int64_t> shape;
  std::optional<int> unit{};  // parameters with the same number are sharded, and gathered together
  bool is_frozen = false;
  std::optional<int> replicas{};     // the ranks that hold it, if not all
  at::ScalarType type = at::kFloat;  // before the engine casts it
  bool is_packed = false;            // see NamedTensors::packed
};

// The bytes of one rank on the config's device, without activations and the process's own.
struct MemoryEstimate {
  int64_t weights = 0;           // with those that are gathered at one time
  int64_t gradients = 0;         // with those on their way
  int64_t optimizer = 0;         // with the masters, or the buffers that they pass through
  int64_t disk = 0;              // under "nvme_path", or offloaded from a GPU to the host
  int64_t largest_gradient = 0;  // the part of `gradients` that backward is computing
};

struct EstimateOptions {
  std::optional<int> stage{};  // in place of the config's
};

// For the config's ranks, precision, optimizer and offload. It must name an optimizer, unless all parameters are
// frozen.
MemoryEstimate estimate_memory(const ResolvedConfig& config, const std::vector<ParameterShape>& parameters,
                               const EstimateOptions& options = {});

// Holds values on the disk of "offload_param" until an engine asks for them, as a DeferredTensor's.
class WeightStore {
 public:
  // Nothing unless the config names such a disk.
  static std::optional<WeightStore> open(const Config& config);

  // The result reads them back. Their room is freed with its last copy.
  std::function<at::Tensor()> put(const at::Tensor& values) const;

 private:
  struct State;
  explicit WeightStore(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace drawbar
