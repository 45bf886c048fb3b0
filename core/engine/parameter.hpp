// One parameter of the model. Its weight has up to four forms:
//   - The model's tensor is the one that the program and autograd see.
//   - The flat weight is the whole weight in the sharding plugin's memory, in the weight dtype. The ABI calls it the
//     weight's home. The model's tensor is a view of it, or a copy if the compute dtype differs or the program has
//     given the tensor other memory.
//   - The slices (slice.hpp) are the ranges of the weight that this rank updates.
//   - The masters (optimizer_state.hpp) are fp32 copies of 16-bit slices.
// An update writes the masters and the slices. The plugin then all-gathers the slices into the flat weight.
#pragma once

#include <c10/util/FunctionRef.h>

#include "engine/catalog.hpp"
#include "tensor/lazy.hpp"

namespace drawbar::engine {

// How a gradient gets to the optimizer.
enum class GradientLayout : uint8_t {
  dense,
  sparse,       // travels as rows and values; the optimizer gets it as a dense gradient
  lazy_sparse,  // travels the same way; the optimizer gets only those rows
};

// What the current step knows of a parameter.
struct StepState {
  at::Tensor gradient;  // during a backward, the sharding plugin reads this

  // The sum of the gradients that wait for a later backward. Some backwards give the plugin none, and a nested one may
  // complete a second gradient after the plugin has read the first, as PyTorch's reentrant checkpointing does.
  at::Tensor held;

  bool is_gradient_wanted = false;  // in this backward, the plugin has neither got the gradient nor dropped it
  bool is_new = false;              // this backward has computed a gradient
  bool is_mixed = false;            // and that has been added to others, so it cannot be taken back
  bool was_unfrozen = false;        // it has required a gradient in some backward of this step
  bool was_used = false;            // this rank has given the plugin a gradient in this step
  bool is_skipped = false;          // it is frozen, or unused on all ranks, so the update skips it as torch.optim does
  std::optional<double> norm;       // of the reduced sum, until the program overwrites that
};

// A non-empty parameter that is trainable, or frozen and sharded.
class Parameter {
 public:
  Parameter(const LocalTensor& local, at::ScalarType weight_type, at::ScalarType compute_type);
  Parameter(Parameter&&) = delete;

  const LocalTensor& local() const { return *local_; }
  const std::string& name() const { return local_->name(); }
  const at::Tensor& tensor() const { return tensor_; }
  at::ScalarType weight_type() const { return weight_type_; }
  int64_t count() const { return description_.count; }
  const drawbar_parameter& description() const { return description_; }
  const drawbar_parameter& whole_description() const { return whole_description_; }

  GradientLayout layout() const { return layout_; }
  void set_layout(GradientLayout layout) { layout_ = layout; }

  // There is no flat weight before `place`, nor between `withdraw` and `restore`.
  const at::Tensor& flat_weight() const { return flat_weight_; }
  bool is_placed() const { return data_.defined(); }
  bool is_gathered() const { return flat_weight_.defined(); }

  // Makes `flat` the flat weight, and moves the initial values into it. All replicas call.
  void place(const at::Tensor& flat);

  // ZeRO-3 reshards the weight with `withdraw`, and calls `restore` once it has all-gathered it. From the first
  // `withdraw` on, the weight is sharded, and the model's tensor is lazy except between `open` and `close`.
  void withdraw();
  void restore(const at::Tensor& flat);
  bool is_sharded() const { return lazy_.defined(); }
  void open();
  void close();
  void set_lender(std::weak_ptr<tensor::Lender> lender, size_t index);

  // Call one of these after the flat weight has changed. They update the model's tensor if that is a copy: all of it,
  // or what `write` writes. A weight of up to `most_for_one_thread` elements is copied by one thread.
  static constexpr int64_t most_for_one_thread = 32768;
  void refresh();
  void refresh_part(c10::function_ref<void(const at::Tensor& copy)> write);

  // Views that the program takes between these two calls keep their values when the weight is resharded.
  void begin_snapshot();
  void end_snapshot();

  // These tell whether the program has given the tensor other memory, or written to it in a way that autograd sees.
  bool is_replaced() const;
  bool has_new_version() const { return version_.current_version() != seen_version_; }

  // The memory that the engine keeps up to date for the model, and whether that is the flat weight itself.
  const at::Tensor& compute_weight() const { return data_; }
  bool aliases_flat_weight() const { return data_.const_data_ptr() == flat_weight_.const_data_ptr(); }

  // Points the tensor at new memory of the engine's, or at `followed`, which each `refresh` then writes. Tensors that
  // the program has taken from the old memory keep their values.
  void renew_memory(const at::Tensor& followed = {});
  bool follows_program() const { return follows_program_; }

  // Brings the tensor in line with the flat weight, once that has the program's edit. It then counts as unedited.
  void accept_edit();

  StepState step;
  int64_t missed_updates = 0;  // the optimizer's step count for this parameter is lower by this much
  std::vector<std::pair<int64_t, at::Tensor>> copied_ranges;  // the plugin's copies of others' slices, by their offsets

  // True for a part whose optimizer needs the whole tensor. One rank then gathers all the parts, and has their state.
  bool is_updated_whole = false;
  int64_t start_of_updates() const { return is_updated_whole ? 0 : local_->start; }

 private:
  const at::Tensor& current() const;
  void repoint(c10::function_ref<void()> change);
  void make_lazy();
  void bump_version();

  // Each step reads these members of every parameter, so they lie together and are not reached through `local_`.
  at::Tensor tensor_;
  c10::VariableVersion version_;
  uint32_t seen_version_ = 0;
  at::ScalarType weight_type_;
  at::ScalarType compute_type_;
  GradientLayout layout_ = GradientLayout::dense;

  const LocalTensor* local_;
  std::vector<int64_t> shape_;
  drawbar_parameter description_;
  drawbar_parameter whole_description_;
  at::Tensor flat_weight_;
  at::Tensor data_;
  at::Tensor lazy_;      // lies over the same storage as `data_`
  at::Tensor snapshot_;  // lies over the same memory, but in a storage of its own
  int openings_ = 0;
  int snapshots_ = 0;
  bool follows_program_ = false;
  std::pair<std::weak_ptr<tensor::Lender>, size_t> lender_;
};

}  // namespace drawbar::engine
