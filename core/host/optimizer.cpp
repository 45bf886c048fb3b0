#include "host/optimizer.hpp"

#include <drawbar/sdk/plugin.hpp>

#include "simd/simd.hpp"

namespace drawbar::host {
namespace {

// Small enough that a tile's gradient and weight are still in cache when they are converted.
constexpr int64_t tile_size = 1024;

}  // namespace

Optimizer::Optimizer(Choice choice)
    : instance_(std::move(choice)),
      table_(instance_.plugin().table<drawbar_optimizer>()),
      slots_(read_list(table_.slots)) {}

bool Optimizer::takes(drawbar_type type) const {
  if (is_basic() || type == DRAWBAR_FP32) return true;
  return instance_.plugin().can(type == DRAWBAR_BF16 ? DRAWBAR_OPTIMIZER_BF16 : DRAWBAR_OPTIMIZER_FP16);
}

drawbar_needs Optimizer::needs(const drawbar_parameter& parameter) const {
  auto needs = sdk::sized<drawbar_needs>();
  if (table_.describe_needs != nullptr) table_.describe_needs(instance_.get(), &parameter, &needs);
  return needs;
}

void Optimizer::measure(const drawbar_step& step, Slices slices) const {
  if (sum_count() == 0) return;
  if (!is_basic())
    return instance_.check(table_.measure_slices(instance_.get(), &step, slices.data(), std::ssize(slices)));
  const std::vector<Tile> tiles = cut_into_tiles(slices);
  std::vector<double> sums(tiles.size() * sum_count());
  sdk::parallel_for(*step.host, tiles.size(),
                    [&](size_t i) { run_tile(table_.measure_tile, step, tiles[i], &sums[i * sum_count()]); });
  for (size_t i = 0; i < sums.size(); ++i) tiles[i / sum_count()].slice->sums[i % sum_count()] += sums[i];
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
  sdk::parallel_for(*step.host, tiles.size(), [&](size_t i) {
    const auto& [slice, first, count, gradient_first] = tiles[i];
    run_tile(table_.update_tile, step, tiles[i], slice->sums);
    if (slice->weight.data != slice->master)
      simd::narrow(slice->master + first, drawbar_subrange(slice->weight, first, count));
  });
}

std::vector<Optimizer::Tile> Optimizer::cut_into_tiles(Slices slices) const {
  std::vector<Tile> tiles;
  for (const drawbar_slice* slice : slices) {
    const int64_t size = needs(*slice->parameter).whole != 0 ? slice->count : tile_size;
    const auto cut = [&](int64_t first, int64_t count, int64_t gradient_first) {
      for (int64_t done = 0; done < count; done += size)
        tiles.push_back({slice, first + done, std::min(size, count - done), gradient_first + done});
    };
    if (slice->row_width == 0) cut(0, slice->count, 0);
    for (int64_t i = 0; i < slice->row_count; ++i)
      cut(slice->rows[i] * slice->row_width, slice->row_width, i * slice->row_width);
  }
  return tiles;
}

void Optimizer::run_tile(TileFunction function, const drawbar_step& step, const Tile& tile, double* sums) const {
  const auto& [slice, first, count, gradient_first] = tile;
  alignas(64) std::array<float, tile_size> small;
  std::vector<float> large(count > tile_size ? static_cast<size_t>(count) : 0);
  float* gradient = large.empty() ? small.data() : large.data();
  simd::widen(drawbar_subrange(slice->gradient, gradient_first, count), step.gradient_scale, gradient);

  std::array<float*, DRAWBAR_MAX_SLOTS> state{};
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    float* values = slice->state[slot];
    state.at(slot) = values != nullptr && slots_[slot].extent == DRAWBAR_PER_ELEMENT ? values + first : values;
  }
  const drawbar_tile view{sizeof(drawbar_tile),
                          slice->parameter,
                          slice->offset + first,
                          count,
                          gradient,
                          slice->master + first,
                          state.data(),
                          sums};
  function(instance_.get(), &step, &view);
}

}  // namespace drawbar::host
