#include "conformance/optimizer_rig.hpp"

#include <atomic>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "conformance/check.hpp"
#include "conformance/gpu_copies.hpp"
#include "tensor/device.hpp"
#include "tensor/services.hpp"

namespace drawbar::conformance {
namespace {

int64_t count_of(const std::vector<int64_t>& shape) {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

void run_in_order(int64_t count, void (*task)(void*, int64_t), void* context) {
  for (int64_t index = 0; index < count; ++index) task(context, index);
}

void run_backwards(int64_t count, void (*task)(void*, int64_t), void* context) {
  while (count > 0) task(context, --count);
}

void run_on_threads(int64_t count, void (*task)(void*, int64_t), void* context) {
  std::atomic<int64_t> left = count;
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int64_t index = --left; index >= 0; index = --left) task(context, index);
    });
  }
}

// No 16-bit arithmetic, so that results can be compared between types and machines.
int32_t only_fp32(drawbar_device /*device*/, drawbar_type type) { return type == DRAWBAR_FP32 ? 1 : 0; }

}  // namespace

Values sample_values(const std::vector<std::vector<int64_t>>& shapes, uint32_t seed) {
  std::minstd_rand random(seed + 1);
  random.discard(4);
  Values all;
  for (const auto& shape : shapes) {
    std::vector<float>& values = all.emplace_back(count_of(shape));
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t largest = 8 + (i * 55 / values.size());
      values[i] = (static_cast<float>(random() % ((2 * largest) + 1)) - static_cast<float>(largest)) / 64;
    }
  }
  return all;
}

OptimizerRig::OptimizerRig(const host::Choice& choice, Arrangement arrangement, const Values& weights)
    : optimizer_(choice),
      options_(choice.options),
      arrangement_(std::move(arrangement)),
      services_(tensor::services()) {
  services_.parallel_for =
      std::array{run_in_order, run_backwards, run_on_threads}.at(static_cast<size_t>(arrangement_.tasks));
  services_.has_fast_matmul = only_fp32;
  size_t next_cut = 0;
  for (const std::vector<int64_t>& shape : arrangement_.shapes) {
    const size_t index = parameters_.size();
    const int64_t count = count_of(shape);
    Parameter& parameter = parameters_.emplace_back("p" + std::to_string(index));
    parameter.description = {sizeof(drawbar_parameter), parameter.name.c_str(), shape.data(), std::ssize(shape), count};
    const bool stays_whole = arrangement_.cuts.empty() || optimizer_.needs(parameter.description).whole != 0;
    for (int64_t offset = 0, length = 0; offset < count; offset += length) {
      length = stays_whole ? count : std::min(count - offset, arrangement_.cuts[next_cut++ % arrangement_.cuts.size()]);
      add_piece(index, offset,
                std::span(weights[index]).subspan(static_cast<size_t>(offset), static_cast<size_t>(length)));
    }
  }
}

void OptimizerRig::add_piece(size_t index, int64_t offset, std::span<const float> weights) {
  const int64_t count = std::ssize(weights);
  const auto buffer = [&](drawbar_type type) { return GuardedBuffer(type, count, arrangement_.placing); };
  const GuardedBuffer master = buffer(DRAWBAR_FP32);
  const Piece* previous = offset > 0 ? &pieces_.back() : nullptr;
  Piece& piece =
      pieces_.emplace_back(index, buffer(arrangement_.gradient_type), master,
                           arrangement_.weight_type == DRAWBAR_FP32 ? master : buffer(arrangement_.weight_type));
  piece.master.write(weights);
  piece.weight.write(weights);

  const drawbar_parameter& description = parameters_[index].description;
  for (size_t slot = 0; slot < optimizer_.slots().size(); ++slot) {
    std::optional<GuardedBuffer>& state = piece.state.emplace_back();
    if (optimizer_.slots()[slot].extent == DRAWBAR_PER_ELEMENT) {
      state = buffer(DRAWBAR_FP32);
    } else {
      state = previous != nullptr ? previous->state[slot] : GuardedBuffer(DRAWBAR_FP32, 1, arrangement_.placing);
    }
    if (!host::uses_slot(optimizer_.needs(description), slot)) state.reset();
    piece.state_data.push_back(state ? state->floats() : nullptr);
  }
  piece.sums.resize(optimizer_.sum_count());
  piece.slice = {sizeof(drawbar_slice),
                 &description,
                 offset,
                 count,
                 piece.gradient.get(),
                 piece.master.floats(),
                 piece.weight.get(),
                 piece.state_data.data(),
                 piece.sums.data(),
                 0,
                 nullptr,
                 0};
  slices_.push_back(&piece.slice);
}

void OptimizerRig::load_gradients(const Values& gradients) {
  for (Piece& piece : pieces_) {
    const auto first = gradients[piece.parameter].begin() + piece.slice.offset;
    piece.loaded_gradient.assign(first, first + piece.slice.count);
    for (float& value : piece.loaded_gradient) value /= arrangement_.gradient_scale;
    piece.gradient.write(piece.loaded_gradient);
  }
}

void OptimizerRig::load_rows(const Values& gradients, const std::function<bool(int64_t)>& is_used) {
  for (Piece& piece : pieces_) {
    drawbar_slice& slice = piece.slice;
    slice.row_width = slice.parameter->shape[1];
    piece.rows.clear();
    piece.loaded_gradient.clear();
    for (int64_t first = slice.offset; first < slice.offset + slice.count; first += slice.row_width) {
      if (!is_used(first / slice.row_width)) continue;
      piece.rows.push_back((first - slice.offset) / slice.row_width);
      std::transform(
          gradients[piece.parameter].begin() + first, gradients[piece.parameter].begin() + first + slice.row_width,
          std::back_inserter(piece.loaded_gradient), [&](float value) { return value / arrangement_.gradient_scale; });
    }
    piece.gradient = GuardedBuffer(arrangement_.gradient_type, std::ssize(piece.loaded_gradient), arrangement_.placing);
    piece.gradient.write(piece.loaded_gradient);
    slice.gradient = piece.gradient.get();
    slice.rows = piece.rows.data();
    slice.row_count = std::ssize(piece.rows);
  }
}

void OptimizerRig::step() {
  const host::OptionView options(options_);
  const drawbar_step step{sizeof(drawbar_step),
                          &services_,
                          ++steps_,
                          options.get(),
                          arrangement_.gradient_scale,
                          arrangement_.device,
                          tensor::current_stream(arrangement_.device)};
  for (Parameter& parameter : parameters_) parameter.totals.assign(optimizer_.sum_count(), 0);
  for (Piece& piece : pieces_) std::ranges::fill(piece.sums, 0);
  if (optimizer_.sum_count() > 0) run_phase(&host::Optimizer::measure, step);
  for (const Piece& piece : pieces_) {
    std::vector<double>& totals = parameters_[piece.parameter].totals;
    std::ranges::transform(totals, piece.sums, totals.begin(), std::plus());
  }
  for (Piece& piece : pieces_) {
    const Parameter& parameter = parameters_[piece.parameter];
    std::ranges::copy(parameter.totals, piece.sums.begin());
    if (piece.slice.offset == 0)
      optimizer_.combine(step, parameter.description, parameter.totals.data(), piece.state_data.data());
  }
  run_phase(&host::Optimizer::update, step);
}

// On a GPU it works on copies of the buffers, guards included.
void OptimizerRig::run_phase(void (host::Optimizer::*phase)(const drawbar_step&, host::Optimizer::Slices) const,
                             const drawbar_step& step) {
  if (step.device.type == DRAWBAR_CPU) return (optimizer_.*phase)(step, slices_);
  GpuCopies copies(step.device);
  const auto copy_of = [&](const GuardedBuffer& buffer) {
    return drawbar_buffer{copies.of(buffer.with_guards(), buffer.get().data), buffer.get().count, buffer.get().type,
                          step.device};
  };
  std::deque<std::pair<drawbar_slice, std::vector<float*>>> copied;
  std::vector<const drawbar_slice*> slices;
  for (Piece& piece : pieces_) {
    auto& [slice, state] = copied.emplace_back(piece.slice, std::vector<float*>());
    for (const auto& values : piece.state)
      state.push_back(values ? static_cast<float*>(copy_of(*values).data) : nullptr);
    slice.gradient = copy_of(piece.gradient);
    slice.master = static_cast<float*>(copy_of(piece.master).data);
    slice.weight = copy_of(piece.weight);
    slice.state = state.data();
    if (!piece.sums.empty())
      slice.sums = static_cast<double*>(copies.of(std::as_writable_bytes(std::span(piece.sums)), slice.sums));
    slices.push_back(&slice);
  }
  (optimizer_.*phase)(step, slices);
  copies.fetch();
}

void OptimizerRig::resume_from(const OptimizerRig& other) {
  steps_ = other.steps_;
  for (size_t i = 0; i < pieces_.size(); ++i) {
    const Piece& saved = other.pieces_[i];
    pieces_[i].master.write(saved.master.read());
    pieces_[i].weight.write(saved.master.read());
    for (size_t slot = 0; slot < saved.state.size(); ++slot) {
      if (saved.state[slot]) pieces_[i].state[slot].value().write(saved.state[slot]->read());
    }
  }
}

Values OptimizerRig::masters() const {
  Values all(parameters_.size());
  for (const Piece& piece : pieces_) std::ranges::copy(piece.master.read(), std::back_inserter(all[piece.parameter]));
  return all;
}

Values OptimizerRig::state(size_t slot) const {
  Values all(parameters_.size());
  for (const Piece& piece : pieces_) {
    if (piece.state[slot]) std::ranges::copy(piece.state[slot]->read(), std::back_inserter(all[piece.parameter]));
  }
  return all;
}

void OptimizerRig::expect_finite() const {
  const auto is_finite = [](const GuardedBuffer& buffer) {
    return std::ranges::all_of(buffer.read(), [](float x) { return std::isfinite(x); });
  };
  for (const Piece& piece : pieces_) {
    expect(is_finite(piece.master), "a weight is inf or NaN after step " + std::to_string(steps_));
    for (size_t slot = 0; slot < piece.state.size(); ++slot) {
      expect(!piece.state[slot] || is_finite(*piece.state[slot]),
             std::string("the slot ") + optimizer_.slots()[slot].name + " holds inf or NaN");
    }
  }
}

void OptimizerRig::expect_guards_whole() const {
  for (const Piece& piece : pieces_) {
    const std::string outside = " of a slice of " + std::to_string(piece.slice.count) + " elements";
    expect(piece.master.are_guards_whole() && piece.weight.are_guards_whole(),
           "it wrote outside the weights" + outside);
    expect(piece.gradient.are_guards_whole() && piece.gradient.read() == piece.loaded_gradient,
           "it wrote to the gradient" + outside);
    for (const auto& state : piece.state)
      expect(!state || state->are_guards_whole(), "it wrote outside the state" + outside);
  }
}

void OptimizerRig::expect_weights_rounded() const {
  for (const Piece& piece : pieces_) {
    const GuardedBuffer rounded(arrangement_.weight_type, piece.slice.count, Placing::aligned);
    rounded.write(piece.master.read());
    expect(piece.weight.read() == rounded.read(), "a 16-bit weight is not its master rounded to nearest even");
  }
}

void expect_close(const Values& actual, const Values& expected, double tolerance, const std::string& when) {
  for (size_t parameter = 0; parameter < expected.size(); ++parameter) {
    for (size_t i = 0; i < expected[parameter].size(); ++i) {
      const double is = actual[parameter][i];
      const double should_be = expected[parameter][i];
      if (std::abs(is - should_be) <= tolerance * (1 + std::abs(should_be))) continue;
      throw Error(when + ", element " + std::to_string(i) + " of parameter " + std::to_string(parameter) + " ends at " +
                  show_number(is) + " instead of " + show_number(should_be));
    }
  }
}

}  // namespace drawbar::conformance
