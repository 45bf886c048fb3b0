// Takes a step's gradients from any backward: the engine's, a loss's own, or another engine's. Hooks on the parameters
// hand each gradient to the sharding plugin as soon as it is complete.
//
// The slices sum the gradients of the micro-batches and ranks, each times `unit()`. Autograd carries the gradient that
// the program asked for, and the division by the ranks waits for the update. Only under a loss scale, where that
// gradient is scaled anyway, is the loss itself divided, so that fp16 sums stay in the range of the mean.
#pragma once

#include "engine/accumulation.hpp"
#include "engine/autograd.hpp"
#include "engine/norm.hpp"
#include "engine/sharded_model.hpp"
#include "host/precision.hpp"

namespace drawbar::engine {

class Backward {
 public:
  // lib/access sets these, to show the gradients in `.grad` and to take what the program has done to them.
  struct Hooks {
    std::function<void()> before = [] {};    // empties `.grad`, and may throw to refuse new gradients
    std::function<void()> make_way = [] {};  // empties `.grad` for another engine that trains the same parameter
    std::function<void()> after = [] {};
  };

  // The arguments must outlive this object.
  Backward(const StepSettings& settings, const host::Precision& precision, ShardedModel& model,
           Accumulation& accumulation);
  Backward(Backward&&) = delete;
  ~Backward();

  void set_hooks(Hooks hooks) { hooks_ = std::move(hooks); }

  // Runs autograd on a micro-batch's mean loss. If it `is_divided`, the program has divided by the micro-batches.
  void run(const at::Tensor& loss, bool is_divided, bool retains_graph);

  // Adds a gradient that did not come from autograd. It waits, as a whole tensor, for the next reduction.
  void hold(size_t index, const at::Tensor& gradient, double factor);

  // Ends a micro-batch that is not the last of its step.
  void end_micro_batch();

  // Takes back what a failed backward has added. Every call into the engine that waits for other ranks does this first.
  void recover();
  Turn take_turn(Turn wish, const std::string& subject = "");

  // Serves the other ranks until all have come. Returns true if all have given the same `token`.
  bool meet(int64_t token = 0);

  // Finishes the reduction, and measures the norms. All ranks call this together, after a turn.
  void reduce();
  bool is_reduced() const { return is_reduced_; }

  // `has_norm` is false if the reduced sums have changed since. `read_norms` sets the parameters' norms, and returns
  // that of all. It waits for the GPU, unless the caller has just done so.
  bool has_norm() const { return is_reduced_ && !is_norm_stale_; }
  double read_norms(bool has_waited = false);

  // A micro-batch's gradient goes into the sums times `unit`. The step's mean gradient is the sums times `to_mean`.
  double unit() const;
  double to_mean() const;

  // These change the reduced gradients. `scale_all` leaves the work to the optimizer's pass.
  void scale_all(double factor) { scale_ *= factor; }
  void scale(size_t index, double factor);
  void clear(size_t index, bool is_dropped);
  void set(size_t index, const at::Tensor& mean);

  // Scales all too, but the step reports its norm without this factor.
  void clip(double factor) {
    scale_all(factor);
    clipping_ *= factor;
  }
  double clipping() const { return clipping_; }

  // Drops the step's gradients so far, or with `discard_deferred` only those that this micro-batch holds from
  // backwards through several engines.
  void discard();
  void discard_deferred();
  bool has_only_deferred() const { return is_deferring_alone_; }
  bool has_gradients() const { return has_gradients_; }

  // Throws if a failed backward has left gradients that could not be taken back.
  void refuse_if_spoiled() const;
  bool is_spoiled() const { return is_spoiled_; }

  // The ranks' sums agree only if they are changed and dropped after the same backward. These count that.
  int64_t shared_backwards() const { return shared_backwards_; }
  int64_t discarded_after() const { return discarded_after_; }

  // Starts the next step. The slices keep the sums until its first backward.
  void end_step();

 private:
  // A backward that has reached this engine, and has not ended.
  struct Pass {
    double factor;          // turns autograd's gradients into units
    bool is_shared;         // the plugin gets the gradients; otherwise they are deferred, and held as whole tensors
    bool is_joint = false;  // it has reached another engine too
    std::weak_ptr<void> running{};
    std::optional<size_t> accumulating{};  // the parameter whose `.grad` autograd is filling
  };

  void before_gradient(size_t index);
  void after_gradient(size_t index);
  bool takes(size_t index) const;
  double own_loss_scale() const;
  void begin(double loss_factor, bool may_share);
  void end();
  void begin_sharing();
  void end_sharing();
  void begin_plugin(bool is_last);
  void apply_scale();
  void measure();

  const StepSettings* settings_;
  const host::Precision* precision_;
  ShardedModel* model_;
  Parameters* parameters_;
  Sharding* sharding_;
  Accumulation* accumulation_;
  GradientNorm squares_;
  Hooks hooks_;
  GradientHooks gradient_hooks_;
  std::shared_ptr<Backward*> self_ = std::make_shared<Backward*>(this);  // tells autograd's callbacks that this lives
  double rank_divisor_ = 1;
  bool sums_in_16_bits_ = false;

  std::optional<Pass> pass_;
  bool is_last_ = false;  // of the plugin's current backward
  bool is_reduced_ = false;
  at::Tensor unread_squares_;
  double norm_ = 0;
  bool is_norm_stale_ = false;
  double scale_ = 1;
  double clipping_ = 1;
  bool has_gradients_ = false;
  bool has_deferred_ = false;
  bool is_deferring_alone_ = false;  // this micro-batch has only held gradients, of joint backwards
  bool has_communicated_ = false;
  bool is_spoiled_ = false;
  int64_t shared_backwards_ = 0;
  int64_t discarded_after_ = 0;
};

}  // namespace drawbar::engine
