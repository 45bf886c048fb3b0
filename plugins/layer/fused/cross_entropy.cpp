// An output head with its loss: the cross-entropy of x times a table's transpose, for each row. The logits are worked
// out for a chunk of the classes at a time. The first chunks are kept, and backward works out the others again.
#include "fused.hpp"
#include "product.hpp"
#include "rows.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "layer/fused/cross_entropy.cpp"
#include <hwy/foreach_target.h>

#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

HWY_FLATTEN double log_of_exponentials(int64_t width, Row logits) {
  const float largest = largest_of(logits, width);
  const float total =
      sum_over(width, [&](Place place) HWY_ATTR { return exponential(hn::Sub(place.load(logits), all(largest))); });
  return static_cast<double>(largest) + std::log(total);
}

// factor * (the probabilities, less 1 at `target`), which may lie outside this row
HWY_FLATTEN void logit_slopes(int64_t width, Row logits, float log_total, int64_t target, float factor, Row slopes) {
  for_each_place(width, [&](Place place) HWY_ATTR {
    Vector slope = exponential(hn::Sub(place.load(logits), all(log_total)));
    if (const int64_t lane = target - place.first; lane >= 0 && lane < lanes)
      slope = hn::MaskedSubOr(slope, hn::Eq(hn::Iota(Floats(), 0), all(static_cast<float>(lane))), slope, all(1));
    place.store(hn::Mul(slope, all(factor)), slopes);
  });
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(log_of_exponentials);
HWY_EXPORT(logit_slopes);

namespace {

enum Input : uint8_t { x_input, table_input, targets_input, kept_totals, kept_chunks };

constexpr int64_t ignored = -100;

class Logits {
 public:
  Logits(const Call& call, Tensor input, Tensor weights) : x(rows_of(input)), table(rows_of(weights)) {
    sdk::require(weights.shape().size() == 2 && x.columns == table.columns && x.values.is_bf16 == table.values.is_bf16,
                 "the input must have the table's width and type");
    // A chunk fits the second-level cache, unless that would make the products narrow.
    width = std::min(table.rows, std::max<int64_t>(512, (int64_t{1} << 18) / x.rows / 64 * 64));
    scratch = rows_of(call.make_like(input, {x.rows, width})).values;
  }

  Matrix classes_from(int64_t first) const { return table.some_rows(first, std::min(width, table.rows - first)); }

  // In `kept` if that has room for it.
  Matrix chunk(const drawbar_host& host, int64_t first, Tensor kept, bool is_first_time) const {
    const bool is_kept = first * x.rows < kept.count();
    const Matrix logits{is_kept ? rows_of(kept).values.from(first * x.rows) : scratch, x.rows,
                        classes_from(first).rows};
    if (is_first_time || !is_kept) multiply_dense(host, {logits, x, classes_from(first).transposed()});
    return logits;
  }

  Matrix x;
  Matrix table;
  int64_t width;
  Row scratch;
};

template <class Visit>
void for_each_row(const drawbar_host& host, int64_t rows, const Visit& visit) {
  for_each_band(host, rows, [&](Band band) {
    for (int64_t row = band.first; row < band.end; ++row) visit(row);
  });
}

double log_of_sum(double log_a, double log_b) {
  return std::max(log_a, log_b) + std::log1p(std::exp(-std::abs(log_a - log_b)));
}

}  // namespace

void cross_entropy(const Settings& settings, const Call& call) {
  const Logits logits(call, call.input(x_input), call.input(table_input));
  const int64_t rows = logits.x.rows;
  const int64_t classes = logits.table.rows;
  const int64_t* const targets = call.input(targets_input).values<int64_t>().data();
  sdk::require(call.input(targets_input).count() == rows, "there must be one target for each row");
  for (const int64_t target : call.input(targets_input).values<int64_t>()) {
    if (target != ignored && (target < 0 || target >= classes))
      sdk::require(false,
                   "the target " + std::to_string(target) + " is none of the " + std::to_string(classes) + " classes");
  }
  const int64_t room = call.is_training() ? settings.kept_logits / rows : 0;
  const Tensor kept =
      call.make_like(call.input(x_input), {rows * (room >= classes ? classes : room / logits.width * logits.width)});
  const Tensor losses = make_floats(call, {rows});
  float* const loss = losses.values<float>().data();
  std::vector<double> log_totals(static_cast<size_t>(rows), -HUGE_VAL);
  for (int64_t first = 0; first < classes; first += logits.width) {
    const Matrix chunk = logits.chunk(*settings.host, first, kept, true);
    for_each_row(*settings.host, rows, [&](int64_t row) {
      double& total = log_totals[static_cast<size_t>(row)];
      total = log_of_sum(total, HWY_DYNAMIC_DISPATCH(log_of_exponentials)(chunk.columns, chunk.row(row)));
      if (const int64_t place = targets[row] - first; place >= 0 && place < chunk.columns)
        copy_values(row_of(loss + row), chunk.row(row).from(place), 1);
    });
  }
  for (int64_t row = 0; const double total : log_totals) {
    loss[row] = targets[row] == ignored ? 0 : static_cast<float>(total - loss[row]);
    ++row;
  }
  call.give(0, losses);
  call.keep({call.input(x_input), call.input(table_input), call.input(targets_input),
             call.make_from(std::vector<float>(log_totals.begin(), log_totals.end())), kept});
}

void undo_cross_entropy(const Settings& settings, const Call& call) {
  const Logits logits(call, call.kept(x_input), call.kept(table_input));
  const int64_t* const targets = call.kept(targets_input).values<int64_t>().data();
  const float* const log_totals = call.kept(kept_totals).values<float>().data();
  const float* const factors = call.gradient(0).values<float>().data();
  const bool has_trained_table = call.input(table_input).needs_gradient();
  const Tensor table_gradient = has_trained_table ? make_same(call, call.input(table_input)) : Tensor();
  const Matrix sums = rows_of(make_floats(call, {logits.x.rows, logits.x.columns}));
  for (int64_t first = 0; first < logits.table.rows; first += logits.width) {
    const Matrix chunk = logits.chunk(*settings.host, first, call.kept(kept_chunks), false);
    const Matrix slopes{logits.scratch, chunk.rows, chunk.columns};
    for_each_row(*settings.host, chunk.rows, [&](int64_t row) {
      HWY_DYNAMIC_DISPATCH(logit_slopes)(chunk.columns, chunk.row(row), log_totals[row], targets[row] - first,
                                         targets[row] == ignored ? 0 : factors[row], slopes.row(row));
    });
    multiply_dense(*settings.host,
                   {.to = sums, .left = slopes, .right = logits.classes_from(first), .adds = first > 0});
    if (has_trained_table)
      multiply_dense(*settings.host,
                     {rows_of(table_gradient).some_rows(first, chunk.columns), slopes.transposed(), logits.x});
  }
  const Tensor gradient = make_same(call, call.input(x_input));
  copy_values(rows_of(gradient).values, sums.values, gradient.count());
  call.give(x_input, gradient);
  if (has_trained_table) call.give(table_input, table_gradient);
}

}  // namespace drawbar::fused
#endif
