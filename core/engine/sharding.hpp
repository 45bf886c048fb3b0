#pragma once

#include "engine/sharding_host.hpp"

namespace drawbar::engine {

// Sends a sharding plugin its events.
class Sharding {
 public:
  // Has the plugin make its plan, and checks that plan across the ranks.
  Sharding(const host::Choice& choice, Parameters& parameters, const host::Communicator& world,
           const drawbar_types& types, at::Device device);
  Sharding(Sharding&&) = delete;

  const drawbar_types& types() const { return types_; }
  const std::vector<Slice>& slices() const { return host_.slices(); }
  const std::vector<SliceAddress>& all_slices() const { return all_slices_; }

  // Runs autograd on one micro-batch, handing over each gradient as it is finished.
  void backward(const at::Tensor& loss, bool is_first, bool is_last);

  // Brings the slices' new weights to the model, on all ranks.
  void publish();

 private:
  void check(drawbar_status status);
  void drop_gradients();

  Parameters* parameters_;
  drawbar_types types_;
  ShardingHost host_;
  drawbar_channel gradient_channel_;
  drawbar_channel weight_channel_;
  std::vector<const drawbar_parameter*> descriptions_;
  std::vector<int64_t> indices_;
  drawbar_replicas replicas_{};
  const drawbar_replicas* only_replicas_ = &replicas_;
  drawbar_plan plan_{};
  host::Instance instance_;  // after all that the plugin may point to
  drawbar_sharding table_;
  std::vector<SliceAddress> all_slices_;
};

}  // namespace drawbar::engine
