// A test fixture that steps an optimizer plugin without an engine, with parameters of any type, alignment and slicing.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "conformance/guarded_buffer.hpp"
#include "conformance/samples.hpp"
#include "host/optimizer.hpp"

namespace drawbar::conformance {

// How the host runs parallel tasks. A dependence on their order may stay hidden on threads, but always shows when they
// run backwards.
enum class Tasks : uint8_t { in_order, backwards, on_threads };

// How a rig holds its parameters. None of it may change an optimizer's result.
struct Arrangement {
  // The slice lengths, used in turn and rounded up to the plugin's alignment. If it is empty, parameters stay whole.
  std::vector<int64_t> cuts{};
  int64_t joined_tiles = 1;
  Placing placing = Placing::aligned;
  drawbar_type gradient_type = DRAWBAR_FP32;
  drawbar_type weight_type = DRAWBAR_FP32;
  float gradient_scale = 1;  // the stored gradients are divided by it
  Tasks tasks = Tasks::in_order;
  drawbar_device device{DRAWBAR_CPU, 0};
};

// Drives an optimizer as the engine does, but on guarded buffers and with no model or ranks. Each slice has its own
// copy of the per-parameter state, as if it were on a rank of its own.
class OptimizerRig {
 public:
  // `weights` defaults to first_weights, and `names` to name_of.
  OptimizerRig(const host::Choice& choice, Shapes shapes, Arrangement arrangement = {},
               const std::optional<Values>& weights = {}, const std::vector<std::string>& names = {});
  OptimizerRig(OptimizerRig&&) = delete;

  // The options for the next steps. A check changes them as a scheduler would.
  host::Options& options() { return options_; }

  void load_gradients(const Values& gradients);

  // Loads a sparse gradient with only the rows for which `is_used` holds. The optimizer must be lazy, and the slices
  // whole rows.
  void load_rows(const Values& gradients, const std::function<bool(int64_t row)>& is_used);
  void step();

  // Takes that many steps, with the gradients of gradients_at.
  void advance(uint32_t steps = 1);

  // Takes over the weights, state and step count of a rig with the same arrangement, and nothing else.
  void resume_from(const OptimizerRig& other);

  Values masters() const;
  Values state(size_t slot) const;
  int64_t state_bytes() const;  // includes the masters, if they are separate from the weights

  // Returns the optimizer's evaluation weights. Throws if computing them changes its state.
  Values evaluation_weights();

  // Each throws if the plugin broke that rule.
  void expect_finite() const;
  void expect_guards_whole() const;
  void expect_weights_rounded() const;

 private:
  struct Parameter {
    std::string name;
    drawbar_parameter description{};
    drawbar_needs needs{};
  };
  struct Piece {
    size_t parameter;
    GuardedBuffer gradient;
    GuardedBuffer weight;
    GuardedBuffer master;  // `weight` itself if that is fp32, or if the plugin wants no master
    GuardedBuffer sums;
    std::vector<std::optional<GuardedBuffer>> state{};
    std::vector<float*> state_data{};
    std::vector<float> loaded_gradient{};
    std::vector<int64_t> rows{};
    drawbar_slice slice{};
  };

  void add_piece(size_t index, int64_t offset, std::span<const float> weights);
  drawbar_step step_with(const host::OptionView& options) const;
  void run_round(const drawbar_step& step);
  void run_phase(void (host::Optimizer::*phase)(const drawbar_step&, host::Optimizer::Slices) const,
                 const drawbar_step& step);
  std::vector<std::byte> all_state() const;

  // Throws an error that names the step and the slice, unless the condition holds.
  void expect_of(const Piece& piece, bool condition, std::string_view fault) const;

  host::Optimizer optimizer_;
  host::Options options_;
  Shapes shapes_;
  Arrangement arrangement_;
  drawbar_host services_;
  std::deque<Parameter> parameters_;
  std::deque<Piece> pieces_;
  std::vector<const drawbar_slice*> slices_;
  GuardedBuffer model_state_;
  int64_t steps_ = 0;
};

}  // namespace drawbar::conformance
