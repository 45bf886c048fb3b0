// Adafactor (Shazeer and Stern, 2018), with torch.optim.Adafactor's options. A matrix keeps the mean square of its
// gradient for each row and column only. Round 0 updates those, and round 1 measures the update, to clip it.
#include <cmath>
#include <numeric>

#include "optimizer/common/fused_pass.hpp"
#include "optimizer/common/options.hpp"

namespace drawbar::optimizer {
namespace {

enum Slot : uint8_t { row_var, col_var, row_mean, variance, step_size };

// The first sum holds the squared weights in round 0, and the squared update in round 1. The extra sums that follow
// hold the squared gradient of each row, and then of each column.
constexpr int32_t square_sums = 1;

// The shape of a factored tensor. Its last two dimensions form a matrix, and the others are batch dimensions.
struct Factors {
  explicit Factors(const drawbar_parameter& parameter)
      : height(parameter.shape[parameter.dimensions - 2]),
        width(parameter.shape[parameter.dimensions - 1]),
        rows(parameter.count / width),
        matrices(rows / height),
        columns(matrices * width) {}

  int64_t height;
  int64_t width;
  int64_t rows;  // this and `columns` are totals over all matrices
  int64_t matrices;
  int64_t columns;
};

bool is_factored(const drawbar_parameter& parameter) { return parameter.dimensions > 1; }

// Calls visit(first within the block, count, row, first column) for each part of a row.
template <class Visit>
void for_each_row_part(const Chunk& block, const Visit& visit) {
  const Factors factors(*block.slice->parameter);
  auto [row, column] = std::div(block.slice->offset + block.first, factors.width);
  for (int64_t done = 0; done < block.count; ++row, column = 0) {
    const int64_t count = std::min(factors.width - column, block.count - done);
    visit(done, count, row, (row / factors.height * factors.width) + column);
    done += count;
  }
}

// Divides a block's gradient by the root of its estimated variance.
void normalize(const Chunk& block, float eps, float* gradient) {
  float* const* state = block.slice->state;
  const auto scaled_by = [floor = eps * eps](float factor) {
    return [=](float& value, float estimate) { value /= std::sqrt(std::max(factor * estimate, floor)); };
  };
  if (!is_factored(*block.slice->parameter))
    return apply_rule(scaled_by(1), block.count, gradient, state[variance] + block.first);
  const int64_t height = Factors(*block.slice->parameter).height;
  for_each_row_part(block, [&](int64_t first, int64_t count, int64_t row, int64_t column) {
    apply_rule(scaled_by(state[row_var][row] / state[row_mean][row / height]), count, gradient + first,
               state[col_var] + column);
  });
}

// One chunk's share of the sums. It has only the rows and the matrices that the chunk touches.
struct ChunkSums {
  double squares = 0;
  int64_t first_row = 0;
  int64_t first_column = 0;
  std::vector<double> rows{};
  std::vector<double> columns{};
};

ChunkSums measure_gradient(const Chunk& chunk, float gradient_scale, float rate) {
  const drawbar_slice& slice = *chunk.slice;
  ChunkSums sums;
  if (is_factored(*slice.parameter)) {
    const Factors factors(*slice.parameter);
    const int64_t last_row = (slice.offset + chunk.first + chunk.count - 1) / factors.width;
    sums.first_row = (slice.offset + chunk.first) / factors.width;
    sums.first_column = sums.first_row / factors.height * factors.width;
    sums.rows.resize(static_cast<size_t>(last_row + 1 - sums.first_row));
    sums.columns.resize(static_cast<size_t>((((last_row / factors.height) + 1) * factors.width) - sums.first_column));
  }
  for_each_gradient_block(chunk, gradient_scale, [&](const Chunk& block, const float* gradient) {
    const float* weights = slice.master + block.first;
    sums.squares += simd::dot(weights, weights, static_cast<size_t>(block.count));
    if (!is_factored(*slice.parameter)) {
      const auto average = [rate](float& mean, float value) { mean += rate * ((value * value) - mean); };
      return apply_rule(average, block.count, slice.state[variance] + block.first, gradient);
    }
    for_each_row_part(block, [&](int64_t first, int64_t count, int64_t row, int64_t column) {
      const float* part = gradient + first;
      sums.rows[static_cast<size_t>(row - sums.first_row)] += simd::dot(part, part, static_cast<size_t>(count));
      apply_rule([](double& sum, float value) { sum += value * value; }, count,
                 sums.columns.data() + (column - sums.first_column), part);
    });
  });
  return sums;
}

ChunkSums measure_update(const Chunk& chunk, float gradient_scale, float eps) {
  ChunkSums sums;
  for_each_gradient_block(chunk, gradient_scale, [&](const Chunk& block, float* update) {
    normalize(block, eps, update);
    sums.squares += simd::dot(update, update, static_cast<size_t>(block.count));
  });
  return sums;
}

void add_to_slice(const ChunkSums& sums, const drawbar_slice& slice) {
  slice.sums[0] += sums.squares;
  if (sums.rows.empty()) return;
  const auto add = [](const std::vector<double>& terms, double* to) {
    std::ranges::transform(terms, std::span(to, terms.size()), to, std::plus());
  };
  add(sums.rows, slice.sums + square_sums + sums.first_row);
  add(sums.columns, slice.sums + square_sums + Factors(*slice.parameter).rows + sums.first_column);
}

// The weight of this step's squares in the averages.
double averaging_rate(const sdk::Step& step) { return std::pow(step.number, step.options.number("beta2_decay")); }

float variance_eps(const sdk::Step& step) { return static_cast<float>(step.options.numbers("eps")[0]); }

void update_factors(const sdk::Step& step, const Factors& factors, const double* sums, float* const* state) {
  const auto average = [rate = averaging_rate(step)](float* means, const double* totals, int64_t count, int64_t terms) {
    for (int64_t i = 0; i < count; ++i)
      means[i] += static_cast<float>(rate * ((totals[i] / static_cast<double>(terms)) - means[i]));
  };
  average(state[row_var], sums, factors.rows, factors.width);
  average(state[col_var], sums + factors.rows, factors.columns, factors.height);
  const float eps = variance_eps(step);
  for (int64_t matrix = 0; matrix < factors.matrices; ++matrix) {
    const float* rows = state[row_var] + (matrix * factors.height);
    const double mean = std::accumulate(rows, rows + factors.height, 0.0) / static_cast<double>(factors.height);
    state[row_mean][matrix] = std::max(static_cast<float>(mean), eps);
  }
}

struct Adafactor {
  static constexpr sdk::About about{"adafactor", DRAWBAR_VERSION,
                                    "steps relative to the weights' size, with state for rows and columns only",
                                    DRAWBAR_OPTIMIZER_BF16 | DRAWBAR_OPTIMIZER_FP16};
  static constexpr const char* state_schema = "adafactor/1";
  static constexpr std::array slots{sdk::per_parameter("row_var"), sdk::per_parameter("col_var"),
                                    sdk::per_parameter("row_mean"), sdk::per_element("variance"),
                                    sdk::per_parameter("step_size")};
  static constexpr int32_t sum_count = square_sums;
  static constexpr int32_t rounds = 2;
  static constexpr std::array options{
      lr_option("0.01"),
      sdk::number("beta2_decay", "-0.8", "(-inf, 0]",
                  "a step's squares enter the averages with the step to this power"),
      sdk::option("eps", DRAWBAR_OPTION_PAIR, "[1.1920928955078125e-07, 0.001]", "[0, inf)",
                  "the least root of the variance, and the least size that the weights count as"),
      sdk::number("d", "1", "[1, inf)", "limit on the update's root mean square"),
      weight_decay_option("0"),
  };

  explicit Adafactor(const sdk::Setup& setup) {
    sdk::require(setup.options.numbers("eps")[0] >= 1e-22,
                 "the square of the first eps is 0 in fp32; raise it to 1e-22 or more");
  }

  static void describe_needs(const drawbar_parameter& parameter, drawbar_needs& needs) {
    needs.unused_slots = is_factored(parameter) ? 1U << variance : (1U << row_var) | (1U << col_var) | (1U << row_mean);
    if (!is_factored(parameter)) return;
    const Factors factors(parameter);
    needs.slot_counts[row_var] = factors.rows;
    needs.slot_counts[col_var] = factors.columns;
    needs.slot_counts[row_mean] = factors.matrices;
    needs.extra_sums = factors.rows + factors.columns;
  }

  static void measure(const sdk::Step& step, sdk::Slices slices) {
    // Each chunk has many rows, so that its sums for the columns take little memory.
    std::vector<Chunk> chunks;
    for (const drawbar_slice* slice : slices) {
      const int64_t width = is_factored(*slice->parameter) ? Factors(*slice->parameter).width : 1;
      std::ranges::copy(chunks_of({&slice, 1}, std::max<int64_t>(1 << 17, 32 * width)), std::back_inserter(chunks));
    }
    const auto rate = static_cast<float>(averaging_rate(step));
    const float eps = variance_eps(step);
    std::vector<ChunkSums> sums(chunks.size());
    sdk::parallel_for(*step.host, chunks.size(), [&](size_t i) {
      sums[i] = step.round == 0 ? measure_gradient(chunks[i], step.gradient_scale, rate)
                                : measure_update(chunks[i], step.gradient_scale, eps);
    });
    for (size_t i = 0; i < chunks.size(); ++i) add_to_slice(sums[i], *chunks[i].slice);
  }

  static void combine(const sdk::Step& step, const drawbar_parameter& parameter, const double* totals,
                      float* const* state) {
    const double size = std::sqrt(totals[0] / static_cast<double>(parameter.count));
    if (step.round == 1) {
      *state[step_size] /= static_cast<float>(std::max(1.0, size / step.options.number("d")));
      return;
    }
    const double rate = std::min(step.options.number("lr"), 1 / std::sqrt(step.number));
    *state[step_size] = static_cast<float>(rate * std::max(step.options.numbers("eps")[1], size));
    if (is_factored(parameter)) update_factors(step, Factors(parameter), totals + square_sums, state);
  }

  static void update(const sdk::Step& step, sdk::Slices slices) {
    const auto decay = static_cast<float>(step.options.number("lr") * step.options.number("weight_decay"));
    const float eps = variance_eps(step);
    const std::vector<Chunk> chunks = chunks_of(slices);
    sdk::parallel_for(*step.host, chunks.size(), [&](size_t i) {
      const drawbar_slice& slice = *chunks[i].slice;
      const auto descend = [decay, size = *slice.state[step_size]](float& weight, float change) {
        weight -= (decay * weight) + (size * change);
      };
      for_each_gradient_block(chunks[i], step.gradient_scale, [&](const Chunk& block, float* change) {
        normalize(block, eps, change);
        apply_rule(descend, block.count, slice.master + block.first, change);
        write_weight(block);
      });
    });
  }
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::Adafactor>)
