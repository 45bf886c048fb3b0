// A test fixture that steps an optimizer plugin without an engine, with parameters of any type, alignment and slicing.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "conformance/guarded_buffer.hpp"
#include "host/optimizer.hpp"

namespace drawbar::conformance {

// One list of numbers for each parameter.
using Values = std::vector<std::vector<float>>;

// How the host runs parallel tasks. A dependence on their order may not show on threads, but always does backwards.
enum class Tasks : uint8_t { in_order, backwards, on_threads };

// How a rig holds its parameters. None of it may change an optimizer's result.
struct Arrangement {
  std::vector<std::vector<int64_t>> shapes{{48, 64}, {2048}, {8, 2, 4, 4}};
  std::vector<int64_t> cuts{};  // slice lengths, taken in turn; none leaves parameters whole
  Placing placing = Placing::aligned;
  drawbar_type gradient_type = DRAWBAR_FP32;
  drawbar_type weight_type = DRAWBAR_FP32;
  float gradient_scale = 1;  // the stored gradients are divided by it
  Tasks tasks = Tasks::in_order;
  drawbar_device device{DRAWBAR_CPU, 0};
};

// Multiples of 1/64 below 1 in size, which every type holds exactly and sums without rounding. Their size drifts
// along a parameter, so that the norm of a part differs from that of the whole.
Values sample_values(const std::vector<std::vector<int64_t>>& shapes, uint32_t seed);

// Drives an optimizer as the engine does, but on guarded buffers and with no model or ranks.
class OptimizerRig {
 public:
  OptimizerRig(const host::Choice& choice, Arrangement arrangement, const Values& weights);
  OptimizerRig(OptimizerRig&&) = delete;

  // What the next steps get; a scheduler would change these.
  host::Options& options() { return options_; }

  void load_gradients(const Values& gradients);

  // For a lazy optimizer, on matrices that are cut between rows: only the rows for which `is_used` holds.
  void load_rows(const Values& gradients, const std::function<bool(int64_t row)>& is_used);
  void step();

  // Takes over the weights, slots and step count of a rig with the same arrangement, and nothing else.
  void resume_from(const OptimizerRig& other);

  Values masters() const;
  Values state(size_t slot) const;

  // Each throws if the plugin broke that rule.
  void expect_finite() const;
  void expect_guards_whole() const;
  void expect_weights_rounded() const;

 private:
  struct Parameter {
    std::string name;
    drawbar_parameter description{};
    std::vector<double> totals{};
  };
  struct Piece {
    size_t parameter;
    GuardedBuffer gradient;
    GuardedBuffer master;
    GuardedBuffer weight;
    std::vector<std::optional<GuardedBuffer>> state{};
    std::vector<float*> state_data{};
    std::vector<double> sums{};
    std::vector<float> loaded_gradient{};
    std::vector<int64_t> rows{};
    drawbar_slice slice{};
  };

  void add_piece(size_t index, int64_t offset, std::span<const float> weights);

  void run_phase(void (host::Optimizer::*phase)(const drawbar_step&, host::Optimizer::Slices) const,
                 const drawbar_step& step);

  host::Optimizer optimizer_;
  host::Options options_;
  Arrangement arrangement_;
  drawbar_host services_;
  std::deque<Parameter> parameters_;
  std::deque<Piece> pieces_;
  std::vector<const drawbar_slice*> slices_;
  int64_t steps_ = 0;
};

// Throws, naming the first element that differs by more than `tolerance` times (1 + its size).
void expect_close(const Values& actual, const Values& expected, double tolerance, const std::string& when);

}  // namespace drawbar::conformance
