// Shows an optimizer plugin's state as lazy tensors, as `optimizer.state` has it in PyTorch.
#pragma once

#include "access/copy_lender.hpp"
#include "access/marks.hpp"
#include "engine/stepper.hpp"

namespace drawbar::access {

class Slots final : public CopyLender {
 public:
  Slots(const engine::StepSettings& settings, engine::Stepper& stepper, Marks& marks);

  // Returns the parameter's slots by name, and as "step" the number of its updates.
  std::map<std::string, at::Tensor> of(size_t parameter);

  // Sets one of those. All ranks call, with the same values.
  void set(size_t parameter, const std::string& slot, const at::Tensor& values);

  int64_t updates_of(size_t parameter) const;

 private:
  struct Slot {
    size_t parameter;
    std::string name;
    at::Tensor lazy;
  };

  const at::Tensor& lazy_tensor(size_t index) const override { return slots_.at(index).lazy; }
  at::Tensor read(size_t index) override;
  void write(size_t index, const at::Tensor& values, uint64_t checksum) override;
  at::Tensor gather(size_t index);

  const engine::StepSettings* settings_;
  engine::Stepper* stepper_;
  engine::ShardedModel* model_;
  Marks* marks_;
  std::map<size_t, Slot> slots_;  // the keys are the same on all ranks
};

}  // namespace drawbar::access
