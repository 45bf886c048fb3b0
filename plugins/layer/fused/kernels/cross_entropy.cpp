// The cross-entropy of each row's logits. `logit_cross_entropy` is given the logits. The other two operations compute
// them as x * table^T, one chunk of classes at a time, and save the first chunks for backward, which recomputes the
// others. `head_statistics` also gives each row's entropy, mean logit and most likely class.
#include "layer/fused/fused.hpp"
#include "layer/fused/matmul.hpp"
#include "layer/fused/rows.hpp"
#include "vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace drawbar::fused::HWY_NAMESPACE {
namespace {

HWY_FLATTEN double log_sum_exp(int64_t width, Row logits) {
  const float maximum = row_max(logits, width);
  const float total = row_sum(
      width, [&](VectorSlice slice) HWY_ATTR { return exponential(hn::Sub(slice.load(logits), splat(maximum))); });
  return static_cast<double>(maximum) + std::log(total);
}

// Gives the largest logit, the sum of the logits, and the entropy of their softmax.
HWY_FLATTEN std::array<float, 3> statistics_kernel(int64_t width, Row logits, float log_sum) {
  const auto logit = [&](VectorSlice slice) HWY_ATTR { return slice.load(logits); };
  const float entropy = -row_sum(width, [&](VectorSlice slice) HWY_ATTR {
    const Vector log_probability = hn::Sub(logit(slice), splat(log_sum));
    return hn::Mul(exponential(log_probability), log_probability);
  });
  return {row_max(logits, width), row_sum(width, logit), entropy};
}

HWY_FLATTEN int64_t find_kernel(int64_t width, Row logits, float wanted) {
  for (int64_t first = 0; first < width; first += lanes) {
    const Vector values = VectorSlice{first, HWY_MIN(lanes, width - first)}.load(logits);
    const int64_t lane = hn::FindFirstTrue(Floats(), hn::Eq(values, splat(wanted)));
    if (lane >= 0) return first + lane;
  }
  return 0;
}

// Computes the gradient of one chunk of a row's logits. The target may lie outside this chunk.
HWY_FLATTEN void logits_backward_kernel(int64_t width, Row logits, int64_t target, RowGradient row, Row grad_logits) {
  for_each_vector(width, [&](VectorSlice slice) HWY_ATTR {
    const Vector log_probability = hn::Sub(slice.load(logits), splat(row.log_sum));
    const Vector probability = exponential(log_probability);
    Vector grad = probability;
    if (const int64_t lane = target - slice.first; lane >= 0 && lane < lanes)
      grad = hn::MaskedSubOr(grad, hn::Eq(hn::Iota(Floats(), 0), splat(static_cast<float>(lane))), grad, splat(1));
    grad = hn::MulAdd(grad, splat(row.of_loss), splat(row.of_each_logit));
    if (row.of_entropy != 0) {
      const Vector surplus = hn::Add(log_probability, splat(row.entropy));
      grad = hn::NegMulAdd(hn::Mul(probability, surplus), splat(row.of_entropy), grad);
    }
    slice.store(grad, grad_logits);
  });
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(log_sum_exp);
HWY_EXPORT(statistics_kernel);
HWY_EXPORT(find_kernel);
HWY_EXPORT(logits_backward_kernel);

namespace {

enum Input : uint8_t { x_input, table_input, targets_input, kept_log_sums, kept_chunks, kept_entropies };
enum HeadOutput : uint8_t { losses_output, entropies_output, mean_logits_output, best_classes_output };

constexpr int64_t ignore_index = -100;

class Logits {
 public:
  Logits(const Call& call, Tensor input, Tensor weights) : x(as_matrix(input)), table(as_matrix(weights)) {
    sdk::require(weights.shape().size() == 2 && x.columns == table.columns && x.values.is_bf16 == table.values.is_bf16,
                 "the input must have the table's width and type");
    // A chunk fits the L2 cache, unless that would make the matmuls too narrow.
    width = std::min(table.rows, std::max<int64_t>(512, (int64_t{1} << 18) / x.rows / 64 * 64));
    scratch = as_matrix(call.make_like(input, {x.rows, width})).values;
  }

  Matrix table_chunk(int64_t first) const { return table.slice_rows(first, std::min(width, table.rows - first)); }

  // The logits of the classes from `first`: in `kept` if they are saved for backward, or else in the scratch buffer.
  Matrix chunk(const drawbar_host& host, int64_t first, Tensor kept, bool is_forward) const {
    const bool is_kept = first * x.rows < kept.count();
    const Matrix logits{is_kept ? as_matrix(kept).values.from(first * x.rows) : scratch, x.rows,
                        table_chunk(first).rows};
    if (is_forward || !is_kept) matmul(host, {logits, x, table_chunk(first).transposed()});
    return logits;
  }

  Matrix x;
  Matrix table;
  int64_t width;
  Row scratch;
};

// Summarizes the chunks of one row's logits that it has been given so far.
struct RowSummary {
  void add(Row logits, int64_t first, int64_t width, int64_t target, bool has_statistics) {
    const double own = HWY_DYNAMIC_DISPATCH(log_sum_exp)(width, logits);
    log_sum = std::max(log_sum, own) + std::log1p(std::exp(-std::abs(log_sum - own)));
    if (target >= first && target < first + width) copy_values(as_row(&target_logit), logits.from(target - first), 1);
    if (!has_statistics) return;
    const auto rounded = static_cast<float>(own);
    const auto [maximum, sum, entropy] = HWY_DYNAMIC_DISPATCH(statistics_kernel)(width, logits, rounded);
    expected_logit += std::exp(own - log_sum) * (own - entropy - expected_logit);
    logit_sum += sum;
    if (maximum <= best_logit) return;
    best_logit = maximum;
    best_class = first + HWY_DYNAMIC_DISPATCH(find_kernel)(width, logits, maximum);
  }

  double log_sum = -HUGE_VAL;
  float target_logit = 0;
  double expected_logit = 0;  // the mean of the logits, weighted by their softmax
  double logit_sum = 0;
  float best_logit = -HUGE_VALF;
  int64_t best_class = 0;
};

template <class Visit>
void parallel_for_rows(const drawbar_host& host, int64_t rows, const Visit& visit) {
  parallel_for_tiles(host, rows, [&](RowTile tile) {
    for (int64_t row = tile.first; row < tile.end; ++row) visit(row);
  });
}

// A tensor of one fp32 or int64 value for each row.
template <class Value>
Tensor for_each_row(const Call& call, int64_t rows, const Value& value_of) {
  std::vector<decltype(value_of(0))> values;
  values.reserve(static_cast<size_t>(rows));
  for (int64_t row = 0; row < rows; ++row) values.push_back(value_of(row));
  return call.make_from(values);
}

const int64_t* checked_targets(Tensor targets, int64_t rows, int64_t classes) {
  sdk::require(targets.count() == rows, "there must be one target for each row");
  for (const int64_t target : targets.values<int64_t>()) {
    if (target != ignore_index && (target < 0 || target >= classes))
      sdk::require(false,
                   "the target " + std::to_string(target) + " is none of the " + std::to_string(classes) + " classes");
  }
  return targets.values<int64_t>().data();
}

// Gives the losses as an output. Returns the rows' log-sum-exp, which backward needs.
Tensor give_losses(const Call& call, int64_t rows, const RowSummary* summaries, const int64_t* targets) {
  call.give(losses_output, for_each_row(call, rows, [&](int64_t row) {
              const RowSummary& summary = summaries[row];
              return targets[row] == ignore_index ? 0 : static_cast<float>(summary.log_sum - summary.target_logit);
            }));
  return for_each_row(call, rows, [&](int64_t row) { return static_cast<float>(summaries[row].log_sum); });
}

void head(const Settings& settings, const Call& call, bool has_statistics) {
  const Logits logits(call, call.input(x_input), call.input(table_input));
  const int64_t rows = logits.x.rows;
  const int64_t classes = logits.table.rows;
  const int64_t* const targets = checked_targets(call.input(targets_input), rows, classes);
  const int64_t kept_classes = call.is_training() ? settings.kept_logits / rows : 0;
  const Tensor kept = call.make_like(
      call.input(x_input), {rows * (kept_classes >= classes ? classes : kept_classes / logits.width * logits.width)});
  std::vector<RowSummary> storage(static_cast<size_t>(rows));
  RowSummary* const summaries = storage.data();
  for (int64_t first = 0; first < classes; first += logits.width) {
    const Matrix chunk = logits.chunk(*settings.host, first, kept, true);
    parallel_for_rows(*settings.host, rows, [&](int64_t row) {
      summaries[row].add(chunk.row(row), first, chunk.columns, targets[row], has_statistics);
    });
  }
  call.keep({call.input(x_input), call.input(table_input), call.input(targets_input),
             give_losses(call, rows, summaries, targets), kept});
  if (!has_statistics) return;
  const auto entropy = [&](int64_t row) {
    return static_cast<float>(summaries[row].log_sum - summaries[row].expected_logit);
  };
  const auto mean_logit = [&](int64_t row) {
    return static_cast<float>(summaries[row].logit_sum / static_cast<double>(classes));
  };
  call.give(entropies_output, for_each_row(call, rows, entropy));
  call.give(mean_logits_output, for_each_row(call, rows, mean_logit));
  call.give(best_classes_output, for_each_row(call, rows, [&](int64_t row) { return summaries[row].best_class; }));
  // Backward gets its own copy, so that the program may change the output in place.
  call.keep({for_each_row(call, rows, entropy)});
}

RowGradient row_gradient(const Call& call, Tensor log_sums, int64_t target, int64_t row, int64_t classes) {
  const auto value = [&](Tensor tensor) { return tensor ? tensor.values<float>()[static_cast<size_t>(row)] : 0; };
  return {.log_sum = value(log_sums),
          .entropy = value(call.kept(kept_entropies)),
          .of_loss = target == ignore_index ? 0 : value(call.gradient(losses_output)),
          .of_entropy = value(call.gradient(entropies_output)),
          .of_each_logit = value(call.gradient(mean_logits_output)) / static_cast<float>(classes)};
}

}  // namespace

void cross_entropy(const Settings& settings, const Call& call) { head(settings, call, false); }
void head_statistics(const Settings& settings, const Call& call) { head(settings, call, true); }

void head_backward(const Settings& settings, const Call& call) {
  const Logits logits(call, call.kept(x_input), call.kept(table_input));
  const int64_t* const targets = call.kept(targets_input).values<int64_t>().data();
  std::vector<RowGradient> rows;
  rows.reserve(static_cast<size_t>(logits.x.rows));
  for (int64_t row = 0; row < logits.x.rows; ++row)
    rows.push_back(row_gradient(call, call.kept(kept_log_sums), targets[row], row, logits.table.rows));
  const bool table_needs_gradient = call.input(table_input).needs_gradient();
  const Tensor table_gradient = table_needs_gradient ? empty_like(call, call.input(table_input)) : Tensor();
  const Matrix grad_x = as_matrix(empty_fp32(call, {logits.x.rows, logits.x.columns}));
  for (int64_t first = 0; first < logits.table.rows; first += logits.width) {
    const Matrix chunk = logits.chunk(*settings.host, first, call.kept(kept_chunks), false);
    const Matrix grad_logits{logits.scratch, chunk.rows, chunk.columns};
    parallel_for_rows(*settings.host, chunk.rows, [&](int64_t row) {
      HWY_DYNAMIC_DISPATCH(logits_backward_kernel)(chunk.columns, chunk.row(row), targets[row] - first,
                                                   rows[static_cast<size_t>(row)], grad_logits.row(row));
    });
    matmul(*settings.host,
           {.out = grad_x, .left = grad_logits, .right = logits.table_chunk(first), .accumulate = first > 0});
    if (table_needs_gradient)
      matmul(*settings.host,
             {as_matrix(table_gradient).slice_rows(first, chunk.columns), grad_logits.transposed(), logits.x});
  }
  const Tensor gradient = empty_like(call, call.input(x_input));
  copy_values(as_matrix(gradient).values, grad_x.values, gradient.count());
  call.give(x_input, gradient);
  if (table_needs_gradient) call.give(table_input, table_gradient);
}

void logit_cross_entropy(const Settings& settings, const Call& call) {
  const Matrix logits = as_matrix(call.input(0));
  const int64_t* const targets = checked_targets(call.input(1), logits.rows, logits.columns);
  std::vector<RowSummary> storage(static_cast<size_t>(logits.rows));
  RowSummary* const summaries = storage.data();
  parallel_for_rows(*settings.host, logits.rows,
                    [&](int64_t row) { summaries[row].add(logits.row(row), 0, logits.columns, targets[row], false); });
  call.keep({call.input(0), call.input(1), give_losses(call, logits.rows, summaries, targets)});
}

void logit_cross_entropy_backward(const Settings& settings, const Call& call) {
  const Matrix logits = as_matrix(call.kept(0));
  const int64_t* const targets = call.kept(1).values<int64_t>().data();
  const Tensor gradient = empty_like(call, call.input(0));
  const Matrix grad_logits = as_matrix(gradient);
  parallel_for_rows(*settings.host, logits.rows, [&](int64_t row) {
    const RowGradient own = row_gradient(call, call.kept(2), targets[row], row, logits.columns);
    HWY_DYNAMIC_DISPATCH(logits_backward_kernel)(logits.columns, logits.row(row), targets[row], own,
                                                 grad_logits.row(row));
  });
  call.give(0, gradient);
}

}  // namespace drawbar::fused
#endif
