// Shows the step's gradients in the parameters' `.grad`, and takes what the program does to them.
//
// From the end of a backward until the next one or `step`, `.grad` is a lazy tensor for the unscaled mean gradient of
// the step so far. Scaling and zeroing it are only noted, and its norm is known from the reduction, so clipping moves
// no data. Any other operation gathers it.
#pragma once

#include "access/copy_lender.hpp"
#include "access/marks.hpp"
#include "engine/stepper.hpp"

namespace drawbar::access {

class Gradients final : public CopyLender {
 public:
  Gradients(const engine::StepSettings& settings, engine::Stepper& stepper, Marks& marks);
  ~Gradients() override;

  void show();
  bool is_showing() const { return is_showing_; }

  // Empties `.grad`, and gives the engine what the program has changed, dropped or put there.
  void collect(bool is_for_step);

  // Does that between backward and step, and shows the result again.
  void refresh();

  // Ends the lazy tensors, once their gradients are gone. Using one after that is an error.
  void expire();

  // Says whether this rank knows of a gradient for the parameter.
  bool has(size_t index) const;

  // Both finish the reduction first. `factor_of` turns the parameter's sums into what its `.grad` stands for.
  double factor_of(size_t index);
  void set(size_t index, const at::Tensor& values);

  // Engine's functions of the same names say what these do. All ranks call.
  double clip_grad_norm(double max_norm);
  double norm();

  std::optional<double> norm_of(size_t index) override;
  bool scale(size_t index, double factor) override;
  bool zero(size_t index) override;

 private:
  struct Shown {
    at::Tensor lazy;
    bool is_in_grad = false;
    bool is_zeroed = false;
    double factor = 1;
  };

  // What the program has done to one `.grad`.
  enum class Fate : uint8_t { unshown, kept, zeroed, dropped };

  const at::Tensor& lazy_tensor(size_t index) const override { return shown_[index].lazy; }
  at::Tensor read(size_t index) override;
  void write(size_t index, const at::Tensor& values, uint64_t checksum) override;

  void show(size_t index);
  void expire(size_t index);
  Fate fate_of(size_t index) const;
  bool is_assigned(size_t index) const;
  void drop_all(const std::vector<Fate>& fates, bool keeps_earlier);
  void apply(const std::vector<Fate>& fates, bool keeps_earlier);
  void wait_for_readers();
  void mark(size_t index, uint64_t change);
  void require_reduced(size_t index);
  at::Tensor gather(int64_t id);

  const engine::StepSettings* settings_;
  engine::Stepper* stepper_;
  engine::Backward* backward_;
  engine::ShardedModel* model_;
  engine::Parameters* parameters_;
  Marks* marks_;
  std::vector<Shown> shown_;  // by parameter
  bool is_showing_ = false;
};

}  // namespace drawbar::access
