#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "drawbar/checkpoint.hpp"
#include "drawbar/config.hpp"
#include "drawbar/device.hpp"
#include "drawbar/external_optimizer.hpp"
#include "drawbar/figure.hpp"
#include "drawbar/loader.hpp"
#include "drawbar/model.hpp"
#include "drawbar/process_group.hpp"
#include "drawbar/resolved_config.hpp"

namespace torch::optim {
class Optimizer;
}

namespace drawbar {

struct ParameterGroup {
  std::vector<at::Tensor> parameters{};

  // The optimizer's name, as in the config's optimizer.type. Empty means the config's optimizer.
  std::string optimizer{};

  // A JSON object of options, such as {"weight_decay": 0}. With the config's optimizer, they override the config's.
  std::string params{};

  // The program's own optimizer, in place of the three fields above. The engine steps it, and reads its options anew
  // for each step. A stock Adam, AdamW, SGD or Adagrad works at any stage, and any other at stage 0.
  std::shared_ptr<torch::optim::Optimizer> client{};
};

struct EngineOptions {
  // Trainable parameters that are in no group form a last one, with the config's optimizer.
  std::vector<ParameterGroup> groups{};

  ModelParallel model_parallel{};

  // The schedules of the curricula whose "schedule_type" is "custom".
  CustomSchedules schedules{};

  // An optimizer that the program runs itself, for all groups. A group's `params` may give the "lr" and "betas" that
  // the config's scheduler starts from.
  std::optional<ExternalOptimizer> external_optimizer{};

  // On rank 0, this callback gets the same figures as the config's monitors. Set it on all ranks or on none.
  Monitor monitor{};

  // The program cuts each sequence itself, and a rank's loss is that of its piece. So the gradients of a sequence group
  // are summed, and not averaged.
  bool sums_over_sequence = false;
};

struct BackwardOptions {
  bool is_divided = false;  // the loss has been divided by the accumulation steps already
  bool retains_graph = false;
};

// Trains a model on all ranks. Every rank makes one, from the same config and a model of the same shape, and
// then makes the same calls in the same order.
//
// The engine casts the parameters to the config's precision, and copies each parameter and buffer from the first rank
// that holds it to the others. Parameters can be frozen and unfrozen at any time, alike on all ranks.
//
// Any backward that reaches a parameter counts: this engine's, a loss's own, or another engine's. From its end until
// `step`, the parameter's `.grad` is a lazy tensor (lazy_tensor.hpp) for the step's mean gradient so far. Its norm,
// scaling, clipping and dropping work as in PyTorch, if all ranks change it alike.
class Engine {
 public:
  Engine(const std::shared_ptr<torch::nn::Module>& model, const Config& config, const EngineOptions& options = {});
  Engine(const NamedTensors& model, const Config& config, const EngineOptions& options = {});

  // The config must have been resolved for the data-parallel ranks of `options.model_parallel`.
  Engine(const NamedTensors& model, const ResolvedConfig& config, const EngineOptions& options = {});

  // This overload takes a module holder, as TORCH_MODULE defines.
  template <class Holder>
    requires requires(const Holder& holder) { holder.ptr(); }
  Engine(const Holder& model, const Config& config, const EngineOptions& options = {})
      : Engine(std::shared_ptr<torch::nn::Module>(model.ptr()), config, options) {}

  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  // Runs backward on a micro-batch's mean loss, which the program must not scale. Further calls before `step` add their
  // gradients.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {});

  // Returns the loss times the loss scale, for a program that runs backward itself.
  at::Tensor scale(const at::Tensor& loss);

  // Tells the engine that a forward has run, so that it can refuse the backward of a loss that was not scaled.
  void note_forward();

  // At ZeRO-3, serves the ranks that still run units which this one has skipped. Call it after a forward if a
  // collective of the program's own comes before `backward`. All ranks call.
  void end_forward();

  // Serves what the other ranks need of this one, such as a read of `.grad` on rank 0 alone, until all have called.
  void wait_for_ranks();

  // Runs `work` on each rank, and returns what all of them gave. If it throws on any rank, it throws on all. All ranks
  // call with the same `subject`.
  std::vector<std::string> on_all_ranks(const std::string& subject, const std::function<std::string()>& work);

  // An alternative to `backward`: takes tensors that the program has put into `.grad` as the gradients of a
  // micro-batch's loss times `next_loss_scale()`. All ranks call.
  void take_gradients();

  // Empties the parameters' `.grad`, which drops what that stands for. Micro-batches that `step` has taken stay.
  void zero_grad();

  // Forgets all of this step's gradients so far. Its micro-batches still count. All ranks call.
  void discard_gradients();

  // Whether any rank has gradients in this step so far. All ranks call.
  bool has_gradients();

  // Whether there is a gradient for `gradient` to gather.
  bool has_gradient(const at::Tensor& parameter) const;

  // Whether the current micro-batch has had its backward, and `step` is due.
  bool awaits_step() const;

  // Ends a micro-batch. Updates the weights if that was the last of a step, and says whether it was. It takes the
  // parameters' `.grad`, and leaves them empty.
  bool step();

  // Makes the next call of `step` update the weights, whatever the count of micro-batches.
  void end_step_early();

  // While reduction is paused, no backward is the last of its step, and `step` is refused. Calls do not nest.
  void pause_reduction();
  void resume_reduction();

  // Declares, from now on, whether a micro-batch is the last of its step. With nullopt, the engine counts again.
  // Gradients are still divided by the config's accumulation steps.
  void set_accumulation_boundary(std::optional<bool> is_boundary);
  bool is_accumulation_boundary() const;

  // Between a step's last backward and `step`, these two work on that step's gradients. At any other time they work on
  // the parameters' `.grad`, taken as already summed over the ranks. All ranks call, and get the same answer.
  // `clip_grad_norm` returns the global L2 norm from before clipping. If that is not finite, it scales nothing.
  double clip_grad_norm(double max_norm);
  bool has_overflow() const;

  // A dataset has size(), and get(index), [index] or get_batch(indices). One passed by name must outlive the
  // loader. `collate` turns a std::vector of samples into a batch; the default stacks tensors or Examples and
  // prepares them. The engine keeps the position in each dataset, so a new loader goes on where the last stopped.
  template <class Dataset, class Collate>
    requires(!std::is_same_v<Collate, LoaderOptions>)
  auto loader(Dataset&& dataset, Collate collate, const LoaderOptions& options = {}) {
    auto order = sample_order(detail::size_of(dataset), options);
    const auto kept = std::make_shared<std::tuple<Dataset>>(std::forward<Dataset>(dataset));
    auto make = [kept, collate](const detail::Indices& indices) mutable {
      return collate(detail::samples_at(std::get<0>(*kept), indices));
    };
    return Loader<decltype(make(detail::Indices()))>(std::move(order), make, options.prefetch);
  }
  template <class Dataset>
  auto loader(Dataset&& dataset, const LoaderOptions& options = {}) {
    return loader(std::forward<Dataset>(dataset), default_collation(), options);
  }

  // Returns the order of samples that a loader over that many samples would use, for a program's own loader.
  std::unique_ptr<SampleOrder> sample_order(size_t samples, const LoaderOptions& options = {});

  // Returns the mean of `measure` over the whole dataset; `measure` returns a batch's mean as a tensor. Each sample
  // counts once, on one rank. It runs without gradients, and a model that was given as a module is in evaluation mode.
  template <class Dataset, class Measure, class Collate>
  double evaluate(Dataset&& dataset, Measure measure, Collate collate) {
    return mean_over(detail::size_of(dataset), [&](const detail::Indices& indices) -> at::Tensor {
      auto batch = collate(detail::samples_at(dataset, indices));
      return measure(batch);
    });
  }
  template <class Dataset, class Measure>
  double evaluate(Dataset&& dataset, Measure measure) {
    return evaluate(dataset, measure, default_collation());
  }

  // Moves a tensor, an Example or a std::vector of them to the device, and casts floats to the compute type.
  template <class Batch>
  Batch prepare(Batch batch) const {
    return prepared(std::move(batch), device(), compute_type());
  }

  // These save and load a checkpoint. `folder` holds the checkpoints of one run. Save between steps. A load returns
  // nullopt if there is no checkpoint yet, and otherwise abandons a step that is under way. All ranks call, and a
  // failure throws on all.
  Checkpoint save_checkpoint(const std::filesystem::path& folder, const SaveOptions& options = {});
  std::optional<Checkpoint> load_checkpoint(const std::filesystem::path& folder, const LoadOptions& options = {});

  // Waits until a decoupled save is whole, and throws on all ranks if it has failed. The next save or load does the
  // same first. All ranks call.
  void wait_for_checkpoint();

  // Returns the checkpoint that `load_checkpoint` would load. With node-local storage, it is first copied to the hosts
  // that lack it. All ranks call.
  std::optional<std::filesystem::path> locate_checkpoint(const std::filesystem::path& folder,
                                                         const LoadOptions& options = {});

  // These save and load all parameters and buffers as one plain safetensors file, the trainable ones in fp32. All ranks
  // call, and a failure throws on all.
  void save_weights(const std::filesystem::path& file);
  void load_weights(const std::filesystem::path& file);

  // Calls `visit` with each tensor that `save_weights` would write, and all its names. All ranks call, and all get the
  // values. A tensor whose first name is in `left_out` is not gathered at all.
  void for_each_weight(
      const std::function<void(const std::vector<std::string>& names, const at::Tensor& values)>& visit,
      const std::set<std::string>& left_out = {});

  // Gives the program's own figures to the monitors. It does nothing on ranks other than 0.
  void write_figures(const std::vector<Figure>& figures);

  // These record a Chrome trace of all ranks, from `start_trace` to `save_trace`. All ranks call.
  void start_trace();
  void save_trace(const std::filesystem::path& file);

  // Returns the signal that has asked any rank to stop, or 0. All ranks call. See catch_stop_signals.
  int stop_signal() const;

  const ProcessGroup& world() const;
  const ProcessGroup& data_group() const;      // the data-parallel ranks, which share out a batch
  const ProcessGroup& tensor_group() const;    // the tensor-parallel ranks, which work on the same samples
  const ProcessGroup& sequence_group() const;  // the ranks that share out each sequence
  const ProcessGroup& sample_group() const;    // the ranks of both of those, which get the same samples
  int rank() const { return world().rank(); }
  int world_size() const { return world().size(); }
  at::Device device() const;
  at::ScalarType precision_type() const;  // the dtype that the config names
  at::ScalarType compute_type() const;    // the dtype for inputs: that of the model's parameters, if they have only one

  int64_t global_batch_size() const;
  int64_t micro_batch_size() const;
  int64_t accumulation_steps() const;

  // Returns the sequence length that a "curriculum_learning" of the type "seqlen" sets for the current step. Returns
  // nullopt without such a curriculum, and within `evaluate`.
  std::optional<int64_t> sequence_length() const;

  // `steps` counts the finished steps, including the skipped ones.
  int64_t steps() const;
  int64_t skipped_steps() const;

  // The calls of `step` so far, and whether the last one has updated the weights.
  int64_t micro_steps() const;
  bool was_step_applied() const;

  // These describe the last step, or the first one if none has run yet. The norm is unscaled and from before clipping.
  double learning_rate(size_t group = 0) const;
  double loss_scale() const;
  double gradient_norm() const;
  bool was_step_skipped() const;

  double next_loss_scale() const;

  // Sets the group's learning rate, from the next step on. It throws if the scheduler has rates of its own.
  void set_learning_rate(double rate, size_t group = 0);

  // Returns the trainable parameters of each group, including the groups that the config's "optimizer.groups" adds.
  std::vector<std::vector<at::Tensor>> group_parameters() const;

  // Trains further parameters, or further groups, which come after the present ones. `model` and `groups` say how all
  // is now. The optimizer's state stays, and is held twice during the call. `backward` and `step` call this by
  // themselves if `has_unfrozen`: a parameter that was frozen when the engine was made requires a gradient. All ranks
  // call.
  void replan(const NamedTensors& model, const std::vector<ParameterGroup>& groups);
  bool has_unfrozen() const;

  // Returns the frozen parameters whose optimizer state such a load would find. `load_checkpoint` makes room for that
  // by itself. All ranks call.
  std::vector<at::Tensor> unfrozen_in(const std::filesystem::path& folder, const LoadOptions& options) const;

  // `optimizer_options` returns a group's options for the next step as a JSON object, with the scheduler's values.
  // `set_optimizer_options` changes the options that `params` names, from the next step on. A checkpoint keeps only
  // "lr".
  std::string optimizer_options(size_t group = 0) const;
  void set_optimizer_options(const std::string& params, size_t group = 0);

  // These are for an external optimizer. `owned_parameters` lists the parameters that this rank updates. `with_masters`
  // calls `work` while those hold their whole fp32 master weights, as in a step but without gradients. `work` may
  // change them. All ranks call.
  std::vector<at::Tensor> owned_parameters() const;
  void with_masters(const std::function<void()>& work);

  // Has all ranks run the external optimizer's `answer`. The others join at their next call of the engine. If they do
  // not come soon, the error names the `subject`.
  void ask_optimizer(int64_t question, const std::string& subject);

  // Returns one line that names the plugins in use. Rank 0 also prints it at start-up.
  std::string summary() const;

  // Calls `work`, with autograd off, while these parameters are gathered. `work` may change them, in the same way on
  // all ranks. All ranks call.
  void with_whole(const std::vector<at::Tensor>& parameters, const std::function<void()>& work);

  // `gather` all-gathers the parameters and `release` reshards them. Autograd stays on. With a `source`, `release`
  // first broadcasts that rank's values, except those of a TensorPart. A view that is taken in between keeps the values
  // that it had at the release.
  void gather(const std::vector<at::Tensor>& parameters);
  void release(const std::vector<at::Tensor>& parameters, std::optional<int> source = {});

  // Returns how many updates the optimizer has given this parameter. Steps in which it was frozen or unused do not
  // count.
  int64_t updates_of(const at::Tensor& parameter) const;

  // Returns false while the parameter is sharded.
  bool has_values(const at::Tensor& parameter) const;

  // Gives the model the weights that its optimizer wants evaluated, such as a schedule-free optimizer's average, or the
  // training weights again. For most optimizers they are the same. `evaluate` and `save_weights` switch by themselves.
  // All ranks call.
  void use_evaluation_weights(bool on);

  // Switches them off after an exception. Since the other ranks may have ended, it waits for them only briefly.
  void abandon_evaluation_weights();

  // These gather a parameter's whole master weight, or one slot of its optimizer state, in fp32. The optimizer names
  // its slots, as Adam does "exp_avg". A slot that is not per element is flat. All ranks call, even those that hold no
  // part of the parameter.
  at::Tensor master_weight(const std::string& parameter) const;
  at::Tensor optimizer_state(const std::string& parameter, const std::string& slot) const;

  // Returns a lazy tensor for each slot of the parameter's optimizer state, and for its "step", as torch.optim names
  // them. They follow the updates, and can be written alike on all ranks.
  std::map<std::string, at::Tensor> optimizer_slots(const at::Tensor& parameter);

  // Gathers a parameter's mean gradient in the same way, between `backward` and `step`. It is unscaled, and from before
  // the step's clipping.
  at::Tensor gradient(const std::string& parameter);

  // These set a parameter's master weight, optimizer state or gradient. The values have the shape of this rank's
  // tensor. All ranks call, with the same values where they hold the same tensor.
  void set_master_weight(const at::Tensor& parameter, const at::Tensor& values);
  void set_optimizer_state(const at::Tensor& parameter, const std::string& slot, const at::Tensor& values);
  void set_gradient(const at::Tensor& parameter, const at::Tensor& values);

 private:
  struct State;

  template <class Batch>
  static Batch prepared(Batch batch, at::Device device, at::ScalarType type) {
    if constexpr (std::is_same_v<Batch, at::Tensor>) {
      batch = to_device(batch, device).to(batch.is_floating_point() ? type : batch.scalar_type());
    } else if constexpr (requires { batch.begin(); }) {
      for (auto& item : batch) item = prepared(std::move(item), device, type);
    } else {
      batch.data = prepared(batch.data, device, type);
      if constexpr (requires { batch.target; }) batch.target = prepared(batch.target, device, type);
    }
    return batch;
  }

  struct DefaultCollation {
    at::Device device;
    at::ScalarType type;

    template <class Sample>
    Sample operator()(const std::vector<Sample>& samples) const {
      return prepared(detail::stack_samples(samples), device, type);
    }
    template <class Batch>
    Batch operator()(const Batch& collated) const {
      return prepared(collated, device, type);
    }
  };
  DefaultCollation default_collation() const { return {device(), compute_type()}; }

  double mean_over(size_t samples, const std::function<at::Tensor(const detail::Indices&)>& measure);

  std::unique_ptr<State> state_;
};

}  // namespace drawbar
