#include "host/optimizer.hpp"

#include <drawbar/abi/random.h>

#include <drawbar/sdk/plugin.hpp>

#include "drawbar/util/log.hpp"
#include "simd/simd.hpp"

namespace drawbar::host {
namespace {

// A tile is small enough that its gradient and weight are still in cache when they are converted.
constexpr int64_t tile_size = 1024;

int64_t divide_up(int64_t number, int64_t divisor) { return (number + divisor - 1) / divisor; }

// Room for a tile's fp32 values: on the stack, unless the tile is a long block.
class TileBuffer {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): zeroing would cost as much as the use
  explicit TileBuffer(int64_t count) : large_(count > tile_size ? static_cast<size_t>(count) : 0) {}
  float* data() { return large_.empty() ? small_.data() : large_.data(); }

 private:
  alignas(64) std::array<float, tile_size> small_;
  std::vector<float> large_;
};

// Throws the failure of the first task that has one, so that the threads do not change the message.
void run_tasks(const drawbar_step& step, size_t count, const std::function<void(size_t)>& task) {
  std::vector<std::exception_ptr> failures(count);
  sdk::parallel_for(*step.host, count, [&](size_t i) {
    try {
      task(i);
    } catch (...) {
      failures[i] = std::current_exception();
    }
  });
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace

Optimizer::Optimizer(Choice choice, int64_t joined_tiles)
    : instance_(std::move(choice)),
      table_(instance_.plugin().table<drawbar_optimizer>()),
      slots_(read_list(table_.slots)),
      joined_tiles_(joined_tiles) {
  for (drawbar_slot& slot : slots_) slot.type = slot.type != 0 ? slot.type : drawbar_type{DRAWBAR_FP32};
}

bool Optimizer::takes(drawbar_type type) const {
  if (is_basic() || type == DRAWBAR_FP32) return true;
  return instance_.plugin().can(type == DRAWBAR_BF16 ? DRAWBAR_OPTIMIZER_BF16 : DRAWBAR_OPTIMIZER_FP16);
}

drawbar_needs Optimizer::needs(const drawbar_parameter& parameter) const {
  auto needs = sdk::sized<drawbar_needs>();
  if (table_.describe_needs != nullptr) table_.describe_needs(instance_.get(), &parameter, &needs);
  const auto check = [&](int64_t value, int64_t least, int64_t most, const char* what, const char* slot = nullptr) {
    if (value >= least && value <= most) return;
    instance_.fail(DRAWBAR_BAD_INPUT, "for " + util::quote(parameter.name) + ", describe_needs gives " +
                                          std::to_string(value) + " as " + what +
                                          (slot != nullptr ? " " + util::quote(slot) : "") + "; it must be from " +
                                          std::to_string(least) + " to " + std::to_string(most));
  };
  check(needs.alignment, 0, INT64_MAX, "the alignment");
  check(needs.extra_sums, 0, measures() ? int64_t{1} << 31 : 0,
        measures() ? "extra_sums" : "extra_sums without a measure function");
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    if (!uses_slot(needs, slot)) continue;
    const drawbar_slot& declared = slots_[slot];
    const int64_t most = declared.extent == DRAWBAR_PER_PARAMETER ? int64_t{1} << 36 : 0;
    check(std::span(needs.slot_counts)[slot], 0, most, "the count of the slot", declared.name);
    if (declared.extent == DRAWBAR_PER_BLOCK && needs.alignment == 0) {
      instance_.fail(DRAWBAR_BAD_INPUT, "for " + util::quote(parameter.name) +
                                            ", describe_needs gives 0 as the alignment for the per-block slot " +
                                            util::quote(declared.name) +
                                            "; set needs->alignment, or mark the slot in needs->unused_slots");
    }
  }
  needs.alignment = std::clamp<int64_t>(needs.alignment, 1, std::max<int64_t>(parameter.count, 1));
  return needs;
}

int64_t Optimizer::value_count(size_t slot, const drawbar_needs& needs, int64_t elements) const {
  if (!uses_slot(needs, slot)) return 0;
  if (slots_[slot].extent == DRAWBAR_PER_PARAMETER) return std::max<int64_t>(std::span(needs.slot_counts)[slot], 1);
  return slots_[slot].extent == DRAWBAR_PER_BLOCK ? divide_up(elements, needs.alignment) : elements;
}

// Each task has sums of its own, which are added in order, so the threads do not change the result.
void Optimizer::measure(const drawbar_step& step, Slices slices) const {
  if (!measures()) return;
  if (!is_basic())
    return instance_.check(table_.measure_slices(instance_.get(), &step, slices.data(), std::ssize(slices)));
  struct Task {
    std::span<const Tile> tiles;
    size_t first_sum;
    size_t sum_count;
  };
  const std::vector<Tile> tiles = cut_into_tiles(slices);
  std::vector<Task> tasks;
  size_t all_sums = 0;
  int64_t extra = 0;
  for (std::span rest(tiles); !rest.empty(); rest = rest.subspan(tasks.back().tiles.size())) {
    const drawbar_slice* slice = rest[0].slice;
    if (tasks.empty() || tasks.back().tiles[0].slice != slice) extra = needs(*slice->parameter).extra_sums;
    // If there are many extra sums, many tiles share one set, so that the sums take little memory beside the slice.
    const auto most = std::min(rest.size(), static_cast<size_t>(1 + (32 * extra / rest[0].count)));
    const auto end = std::ranges::find_if(rest.first(most), [&](const Tile& tile) { return tile.slice != slice; });
    tasks.push_back({{rest.begin(), end}, all_sums, static_cast<size_t>(sum_count() + extra)});
    all_sums += tasks.back().sum_count + 1;  // the spare sum detects an overrun
  }
  std::vector<double> sums(all_sums);
  run_tasks(step, tasks.size(), [&](size_t i) {
    for (const Tile& tile : tasks[i].tiles) run_tile(Phase::measure, step, tile, &sums[tasks[i].first_sum]);
  });
  for (const Task& task : tasks) {
    if (sums[task.first_sum + task.sum_count] != 0) {
      instance_.fail(DRAWBAR_FAILURE,
                     "it wrote outside the sums of " + util::quote(task.tiles[0].slice->parameter->name) +
                         ", for which sum_count and needs->extra_sums come to " + std::to_string(task.sum_count));
    }
    for (size_t i = 0; i < task.sum_count; ++i) task.tiles[0].slice->sums[i] += sums[task.first_sum + i];
  }
}

void Optimizer::combine_model(const drawbar_step& step, const double* totals, double* state) const {
  if (table_.combine_model != nullptr) table_.combine_model(instance_.get(), &step, totals, state);
}

void Optimizer::combine(const drawbar_step& step, const drawbar_parameter& parameter, const double* totals,
                        float* const* state) const {
  if (table_.combine == nullptr || step.device.type != DRAWBAR_CPU) return;
  std::array<float*, DRAWBAR_MAX_SLOTS> own{};
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    if (slots_[slot].extent == DRAWBAR_PER_PARAMETER) own.at(slot) = state[slot];
  }
  table_.combine(instance_.get(), &step, &parameter, totals, own.data());
}

void Optimizer::update(const drawbar_step& step, Slices slices) const {
  if (!is_basic())
    return instance_.check(table_.update_slices(instance_.get(), &step, slices.data(), std::ssize(slices)));
  const std::vector<Tile> tiles = cut_into_tiles(slices);
  run_tasks(step, tiles.size(), [&](size_t i) { run_tile(Phase::update, step, tiles[i], tiles[i].slice->sums); });
}

void Optimizer::write_evaluation_weights(const drawbar_step& step, Slices slices) const {
  if (!has_evaluation_weights()) return;
  // A sparse table gets all its rows written, not only those of the last step.
  std::vector<drawbar_slice> dense;
  std::vector<const drawbar_slice*> pointers;
  dense.reserve(slices.size());
  for (const drawbar_slice* slice : slices) {
    pointers.push_back(&dense.emplace_back(*slice));
    dense.back().row_width = dense.back().row_count = 0;
  }
  const std::vector<Tile> tiles = cut_into_tiles(pointers);
  run_tasks(step, tiles.size(), [&](size_t i) { run_tile(Phase::evaluation, step, tiles[i], nullptr); });
}

std::vector<Optimizer::Tile> Optimizer::cut_into_tiles(Slices slices) const {
  std::vector<Tile> tiles;
  for (const drawbar_slice* slice : slices) {
    const drawbar_needs wanted = needs(*slice->parameter);
    const int64_t blocks = joined_tiles_ * std::max<int64_t>(tile_size / wanted.alignment, 1);
    const int64_t size = wanted.whole != 0 ? slice->count : blocks * wanted.alignment;
    const auto cut = [&](int64_t first, int64_t count, int64_t gradient_first) {
      for (int64_t done = 0; done < count; done += size)
        tiles.push_back({slice, first + done, std::min(size, count - done), gradient_first + done,
                         (first + done) / wanted.alignment});
    };
    if (slice->row_width == 0) cut(0, slice->count, 0);
    for (int64_t i = 0; i < slice->row_count; ++i)
      cut(slice->rows[i] * slice->row_width, slice->row_width, i * slice->row_width);
  }
  return tiles;
}

void Optimizer::run_tile(Phase phase, const drawbar_step& step, const Tile& tile, double* sums) const {
  const auto& [slice, first, count, gradient_first, first_block] = tile;
  const bool evaluates = phase == Phase::evaluation;
  const drawbar_buffer stored = drawbar_subrange(slice->weight, first, count);
  TileBuffer gradient(evaluates ? 0 : count);
  if (!evaluates)
    simd::widen(drawbar_subrange(slice->gradient, gradient_first, count), step.gradient_scale, gradient.data());
  TileBuffer widened(slice->master == nullptr ? count : 0);
  if (slice->master == nullptr) simd::widen(stored, 1, widened.data());
  float* weight = slice->master != nullptr ? slice->master + first : widened.data();

  std::array<float*, DRAWBAR_MAX_SLOTS> state{};
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    const int64_t start = std::array{first, int64_t{0}, first_block}.at(static_cast<size_t>(slots_[slot].extent));
    if (slice->state[slot] != nullptr)
      state.at(slot) =
          static_cast<float*>(drawbar_subrange({slice->state[slot], 0, slots_[slot].type, step.device}, start, 0).data);
  }
  const TileCall view{{sizeof(drawbar_tile), slice->parameter, slice->offset + first, count,
                       evaluates ? nullptr : gradient.data(), weight, state.data(), sums}};
  const std::array functions{table_.measure_tile, table_.update_tile, table_.evaluation_weights};
  functions.at(static_cast<size_t>(phase))(instance_.get(), &step, &view);
  view.scratch.clear();
  if (view.code != DRAWBAR_SUCCESS)
    instance_.fail(view.code, "for " + util::quote(slice->parameter->name) + ", " + view.message);

  if (phase == Phase::measure || slice->weight.data == slice->master) return;
  if (slice->master != nullptr || evaluates) return simd::narrow(weight, stored);
  simd::narrow_stochastically(weight, stored, drawbar_random_key(0, step.number, slice->parameter), view.offset);
}

}  // namespace drawbar::host
