#include "conformance/optimizer_rig.hpp"

#include <ATen/Parallel.h>

#include <atomic>
#include <cmath>
#include <thread>

#include "conformance/check.hpp"
#include "conformance/gpu_copies.hpp"
#include "drawbar/util/log.hpp"
#include "machine/services.hpp"
#include "tensor/device.hpp"

namespace drawbar::conformance {
namespace {

std::span<double> doubles_in(const GuardedBuffer& buffer) {
  return {static_cast<double*>(buffer.get().data), static_cast<size_t>(buffer.get().count)};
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

// Reports no fast 16-bit matmul, so that results can be compared between dtypes and machines.
int32_t only_fp32(drawbar_device /*device*/, drawbar_type type) { return type == DRAWBAR_FP32 ? 1 : 0; }

constexpr const char* see_message = "the message is the plugin's own, or that of a host function which it has called";

void fail_without_usual_fix(const drawbar_tile* tile, drawbar_status status) {
  if (status.code != DRAWBAR_SUCCESS) suggest_fix(see_message);
  machine::services().fail(tile, status);
}

// The product of such a call depends on the order in which the library works.
drawbar_status matmul_without_overlap(const drawbar_matmul* product) {
  const auto overlaps_result = [&](const drawbar_buffer& factor) {
    const auto end_of = [](const drawbar_buffer& buffer) { return drawbar_subrange(buffer, buffer.count, 0).data; };
    return std::less()(factor.data, end_of(product->c)) && std::less()(product->c.data, end_of(factor));
  };
  if (!overlaps_result(product->a) && !overlaps_result(product->b)) return machine::services().matmul(product);
  return drawbar_fail(DRAWBAR_FAILURE, "matmul's c overlaps a factor; write the product to other memory");
}

void* guarded_scratch(const drawbar_tile* tile, int64_t bytes) {
  // The host's own function refuses a size that is impossible.
  if (machine::services().scratch(tile, bytes) == nullptr) {
    suggest_fix(see_message);
    return nullptr;
  }
  const GuardedBuffer buffer(DRAWBAR_UINT8, bytes, Placing::aligned);
  const auto check_guards = [tile, buffer](void* /*memory*/) {
    if (buffer.are_guards_whole()) return;
    suggest_fix("stay within the " + std::to_string(buffer.get().count) + " bytes; `scratch` counts bytes, not values");
    machine::services().fail(tile, drawbar_fail(DRAWBAR_FAILURE, "it wrote outside its scratch memory"));
  };
  return static_cast<const host::TileCall*>(tile)->scratch.emplace_back(buffer.get().data, check_guards).get();
}

}  // namespace

OptimizerRig::OptimizerRig(const host::Choice& choice, Shapes shapes, Arrangement arrangement,
                           const std::optional<Values>& weights, const std::vector<std::string>& names)
    : optimizer_(choice, arrangement.joined_tiles),
      options_(choice.options),
      shapes_(std::move(shapes)),
      arrangement_(std::move(arrangement)),
      services_(machine::services()),
      model_state_(DRAWBAR_FP64, static_cast<int64_t>(optimizer_.model_state_count()), arrangement_.placing) {
  // The rig brings its own threads, and the host's matmuls are too small here to gain from any.
  at::set_num_threads(1);
  services_.parallel_for =
      std::array{run_in_order, run_backwards, run_on_threads}.at(static_cast<size_t>(arrangement_.tasks));
  services_.has_fast_matmul = only_fp32;
  services_.matmul = matmul_without_overlap;
  services_.fail = fail_without_usual_fix;
  if (arrangement_.placing != Placing::aligned) services_.scratch = guarded_scratch;
  const Values values = weights ? *weights : first_weights(shapes_);
  for (const Shape& shape : shapes_) {
    const size_t index = parameters_.size();
    const int64_t count = count_of(shape);
    Parameter& parameter = parameters_.emplace_back(names.empty() ? name_of(shapes_, index) : names[index]);
    parameter.description = {sizeof(drawbar_parameter), parameter.name.c_str(), shape.data(), std::ssize(shape), count};
    parameter.needs = optimizer_.needs(parameter.description);
    const int64_t block = arrangement_.cuts.empty() || parameter.needs.whole != 0 ? count : parameter.needs.alignment;
    size_t next_cut = 0;
    for (int64_t offset = 0, length = 0; offset < count; offset += length) {
      const int64_t wanted = block == count ? count : arrangement_.cuts[next_cut++ % arrangement_.cuts.size()];
      length = std::min(count - offset, (wanted + block - 1) / block * block);
      add_piece(index, offset,
                std::span(values[index]).subspan(static_cast<size_t>(offset), static_cast<size_t>(length)));
    }
  }
}

void OptimizerRig::add_piece(size_t index, int64_t offset, std::span<const float> weights) {
  const int64_t count = std::ssize(weights);
  const drawbar_needs& needs = parameters_[index].needs;
  const auto buffer = [&](drawbar_type type, int64_t size) { return GuardedBuffer(type, size, arrangement_.placing); };
  const GuardedBuffer weight = buffer(arrangement_.weight_type, count);
  const bool has_master = host::has_master(needs, arrangement_.weight_type);
  Piece& piece = pieces_.emplace_back(
      index, buffer(arrangement_.gradient_type, count), weight,
      has_master && arrangement_.weight_type != DRAWBAR_FP32 ? buffer(DRAWBAR_FP32, count) : weight,
      buffer(DRAWBAR_FP64, optimizer_.sum_count() + needs.extra_sums));
  piece.master.write(weights);
  piece.weight.write(weights);
  for (size_t slot = 0; slot < optimizer_.slots().size(); ++slot) {
    std::optional<GuardedBuffer>& state = piece.state.emplace_back();
    if (host::uses_slot(needs, slot))
      state = buffer(optimizer_.slots()[slot].type, optimizer_.value_count(slot, needs, count));
    piece.state_data.push_back(state ? state->floats() : nullptr);
  }
  piece.slice = {sizeof(drawbar_slice),
                 &parameters_[index].description,
                 offset,
                 count,
                 piece.gradient.get(),
                 has_master ? piece.master.floats() : nullptr,
                 piece.weight.get(),
                 piece.state_data.data(),
                 doubles_in(piece.sums).data(),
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

drawbar_step OptimizerRig::step_with(const host::OptionView& options) const {
  return {sizeof(drawbar_step),
          &services_,
          steps_,
          options.get(),
          arrangement_.gradient_scale,
          arrangement_.device,
          tensor::current_stream(arrangement_.device),
          0,
          doubles_in(model_state_).data()};
}

void OptimizerRig::step() {
  ++steps_;
  note_progress();
  note_position("in step " + std::to_string(steps_) +
                (shapes_.size() == 1 ? ", on " + describe_parameter(shapes_, 0) : ""));
  const host::OptionView options(options_);
  for (drawbar_step step = step_with(options); step.round < optimizer_.rounds(); ++step.round) run_round(step);
  run_phase(&host::Optimizer::update, step_with(options));
}

void OptimizerRig::advance(uint32_t steps) {
  for (uint32_t done = 0; done < steps; ++done) {
    load_gradients(gradients_at(shapes_, static_cast<uint32_t>(steps_) + 1));
    step();
  }
}

void OptimizerRig::run_round(const drawbar_step& step) {
  for (const Piece& piece : pieces_) std::ranges::fill(doubles_in(piece.sums), 0);
  if (optimizer_.measures()) {
    // Comparing the weights costs time, so only the runs that look for memory faults do it.
    const std::optional<Values> before =
        arrangement_.placing == Placing::before_hole ? std::optional(masters()) : std::nullopt;
    run_phase(&host::Optimizer::measure, step);
    if (before)
      expect_close(masters(), *before, 0, "measure changed a weight: in step " + std::to_string(steps_), shapes_);
  }
  std::vector<std::vector<double>> totals(parameters_.size());
  std::vector<double> model_totals(static_cast<size_t>(optimizer_.sum_count()));
  for (const Piece& piece : pieces_) {
    const std::span sums = doubles_in(piece.sums);
    totals[piece.parameter].resize(sums.size());
    for (std::vector<double>* to : {&totals[piece.parameter], &model_totals})
      std::ranges::transform(*to, sums, to->begin(), std::plus());
  }
  optimizer_.combine_model(step, model_totals.data(), doubles_in(model_state_).data());
  for (const Piece& piece : pieces_) {
    std::ranges::copy(totals[piece.parameter], doubles_in(piece.sums).begin());
    optimizer_.combine(step, *piece.slice.parameter, piece.slice.sums, piece.slice.state);
  }
}

// On a GPU, the phase runs on copies of the buffers, guard bytes included.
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
  for (const Piece& piece : pieces_) {
    auto& [slice, state] = copied.emplace_back(piece.slice, std::vector<float*>());
    for (const auto& values : piece.state)
      state.push_back(values ? static_cast<float*>(copy_of(*values).data) : nullptr);
    slice.gradient = copy_of(piece.gradient);
    if (slice.master != nullptr) slice.master = static_cast<float*>(copy_of(piece.master).data);
    slice.weight = copy_of(piece.weight);
    slice.state = state.data();
    slice.sums = static_cast<double*>(copy_of(piece.sums).data);
    slices.push_back(&slice);
  }
  (optimizer_.*phase)(step, slices);
  copies.fetch();
}

void OptimizerRig::resume_from(const OptimizerRig& other) {
  steps_ = other.steps_;
  std::ranges::copy(other.model_state_.bytes(), model_state_.bytes().begin());
  for (size_t i = 0; i < pieces_.size(); ++i) {
    const Piece& saved = other.pieces_[i];
    pieces_[i].master.write(saved.master.read());
    pieces_[i].weight.write(saved.master.read());
    for (size_t slot = 0; slot < saved.state.size(); ++slot) {
      if (saved.state[slot])
        std::ranges::copy(saved.state[slot]->bytes(), pieces_[i].state[slot].value().bytes().begin());
    }
  }
}

Values OptimizerRig::masters() const {
  Values all(parameters_.size());
  for (const Piece& piece : pieces_) {
    const std::vector<float> values = piece.master.read();
    all[piece.parameter].insert(all[piece.parameter].end(), values.begin(), values.end());
  }
  return all;
}

Values OptimizerRig::state(size_t slot) const {
  Values all(parameters_.size());
  for (const Piece& piece : pieces_) {
    if (piece.state[slot]) std::ranges::copy(piece.state[slot]->read(), std::back_inserter(all[piece.parameter]));
  }
  return all;
}

std::vector<std::byte> OptimizerRig::all_state() const {
  std::vector<std::byte> all;
  for (const Piece& piece : pieces_) {
    for (const auto& state : piece.state) {
      if (state) all.insert(all.end(), state->bytes().begin(), state->bytes().end());
    }
  }
  return all;
}

int64_t OptimizerRig::state_bytes() const {
  int64_t bytes = std::ssize(all_state());
  for (const Piece& piece : pieces_)
    bytes += piece.master.floats() != piece.weight.floats() ? std::ssize(piece.master.bytes()) : 0;
  return bytes;
}

Values OptimizerRig::evaluation_weights() {
  const Values training = masters();
  const std::vector<std::byte> before = all_state();
  const host::OptionView options(options_);
  optimizer_.write_evaluation_weights(step_with(options), slices_);
  expect(all_state() == before, "evaluation_weights changed the state, after step " + std::to_string(steps_));
  expect_finite();
  expect_guards_whole();
  Values weights = masters();
  for (const Piece& piece : pieces_) {
    for (const GuardedBuffer* buffer : {&piece.master, &piece.weight})
      buffer->write(std::span(training[piece.parameter]).subspan(static_cast<size_t>(piece.slice.offset)));
  }
  return weights;
}

void OptimizerRig::expect_of(const Piece& piece, bool condition, std::string_view fault) const {
  if (condition) return;
  throw Error(std::string(fault) + " in step " + std::to_string(steps_) + ", in the slice of elements " +
              std::to_string(piece.slice.offset) + " to " + std::to_string(piece.slice.offset + piece.slice.count - 1) +
              " of " + describe_parameter(shapes_, piece.parameter));
}

// Checks only the weights, since a slot may hold bytes that are not valid floats.
void OptimizerRig::expect_finite() const {
  for (const Piece& piece : pieces_) {
    const std::vector<float> weights = piece.master.read();
    const auto found = std::ranges::find_if(weights, [](float weight) { return !std::isfinite(weight); });
    if (found == weights.end()) continue;
    throw Error("element " + std::to_string(piece.slice.offset + (found - weights.begin())) + " of " +
                describe_parameter(shapes_, piece.parameter) + " is inf or NaN after step " + std::to_string(steps_));
  }
}

void OptimizerRig::expect_guards_whole() const {
  expect(model_state_.are_guards_whole(), "it wrote outside the model's state in step " + std::to_string(steps_));
  for (const Piece& piece : pieces_) {
    expect_of(piece, piece.master.are_guards_whole() && piece.weight.are_guards_whole(),
              "it wrote outside the weights");
    expect_of(piece, piece.gradient.are_guards_whole() && piece.gradient.read() == piece.loaded_gradient,
              "it wrote to the gradient");
    expect_of(piece, piece.sums.are_guards_whole(), "it wrote outside the sums");
    for (size_t slot = 0; const auto& state : piece.state) {
      const char* name = optimizer_.slots()[slot++].name;
      if (!state || state->are_guards_whole()) continue;
      suggest_fix("the slot has " + std::to_string(state->get().count) + " values of " +
                  std::to_string(drawbar_type_bytes(state->get().type)) +
                  " bytes here; stay within them, also in a vector loop's tail, or declare its type, extent or "
                  "needs->slot_counts otherwise");
      expect_of(piece, false, "it wrote outside the state " + util::quote(name));
    }
  }
}

void OptimizerRig::expect_weights_rounded() const {
  for (const Piece& piece : pieces_) {
    const GuardedBuffer rounded(arrangement_.weight_type, piece.slice.count, Placing::aligned);
    rounded.write(piece.master.read());
    expect_of(piece, piece.weight.read() == rounded.read(),
              "a 16-bit weight is not its master rounded to nearest even");
  }
}

}  // namespace drawbar::conformance
