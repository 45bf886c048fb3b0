// A fused output projection and loss: the cross-entropy of x * table^T for each row. The logits are computed one
// chunk of classes at a time. The first chunks are saved for backward, which recomputes the others.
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

// grad_loss * (softmax(logits) - one_hot(target)). The target may lie outside this chunk.
HWY_FLATTEN void logits_backward_kernel(int64_t width, Row logits, float log_sum, int64_t target, float grad_loss,
                                        Row grad_logits) {
  for_each_vector(width, [&](VectorSlice slice) HWY_ATTR {
    Vector grad = exponential(hn::Sub(slice.load(logits), splat(log_sum)));
    if (const int64_t lane = target - slice.first; lane >= 0 && lane < lanes)
      grad = hn::MaskedSubOr(grad, hn::Eq(hn::Iota(Floats(), 0), splat(static_cast<float>(lane))), grad, splat(1));
    slice.store(hn::Mul(grad, splat(grad_loss)), grad_logits);
  });
}

}  // namespace
}  // namespace drawbar::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace drawbar::fused {

HWY_EXPORT(log_sum_exp);
HWY_EXPORT(logits_backward_kernel);

namespace {

enum Input : uint8_t { x_input, table_input, targets_input, kept_log_sums, kept_chunks };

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

template <class Visit>
void parallel_for_rows(const drawbar_host& host, int64_t rows, const Visit& visit) {
  parallel_for_tiles(host, rows, [&](RowTile tile) {
    for (int64_t row = tile.first; row < tile.end; ++row) visit(row);
  });
}

double log_add_exp(double log_a, double log_b) {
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
    if (target != ignore_index && (target < 0 || target >= classes))
      sdk::require(false,
                   "the target " + std::to_string(target) + " is none of the " + std::to_string(classes) + " classes");
  }
  const int64_t kept_classes = call.is_training() ? settings.kept_logits / rows : 0;
  const Tensor kept = call.make_like(
      call.input(x_input), {rows * (kept_classes >= classes ? classes : kept_classes / logits.width * logits.width)});
  const Tensor losses = empty_fp32(call, {rows});
  float* const loss = losses.values<float>().data();
  std::vector<double> log_sums(static_cast<size_t>(rows), -HUGE_VAL);
  for (int64_t first = 0; first < classes; first += logits.width) {
    const Matrix chunk = logits.chunk(*settings.host, first, kept, true);
    parallel_for_rows(*settings.host, rows, [&](int64_t row) {
      double& total = log_sums[static_cast<size_t>(row)];
      total = log_add_exp(total, HWY_DYNAMIC_DISPATCH(log_sum_exp)(chunk.columns, chunk.row(row)));
      if (const int64_t column = targets[row] - first; column >= 0 && column < chunk.columns)
        copy_values(as_row(loss + row), chunk.row(row).from(column), 1);
    });
  }
  for (int64_t row = 0; const double total : log_sums) {
    loss[row] = targets[row] == ignore_index ? 0 : static_cast<float>(total - loss[row]);
    ++row;
  }
  call.give(0, losses);
  call.keep({call.input(x_input), call.input(table_input), call.input(targets_input),
             call.make_from(std::vector<float>(log_sums.begin(), log_sums.end())), kept});
}

void cross_entropy_backward(const Settings& settings, const Call& call) {
  const Logits logits(call, call.kept(x_input), call.kept(table_input));
  const int64_t* const targets = call.kept(targets_input).values<int64_t>().data();
  const float* const log_sums = call.kept(kept_log_sums).values<float>().data();
  const float* const grad_losses = call.gradient(0).values<float>().data();
  const bool table_needs_gradient = call.input(table_input).needs_gradient();
  const Tensor table_gradient = table_needs_gradient ? empty_like(call, call.input(table_input)) : Tensor();
  const Matrix grad_x = as_matrix(empty_fp32(call, {logits.x.rows, logits.x.columns}));
  for (int64_t first = 0; first < logits.table.rows; first += logits.width) {
    const Matrix chunk = logits.chunk(*settings.host, first, call.kept(kept_chunks), false);
    const Matrix grad_logits{logits.scratch, chunk.rows, chunk.columns};
    parallel_for_rows(*settings.host, chunk.rows, [&](int64_t row) {
      HWY_DYNAMIC_DISPATCH(logits_backward_kernel)(chunk.columns, chunk.row(row), log_sums[row], targets[row] - first,
                                                   targets[row] == ignore_index ? 0 : grad_losses[row],
                                                   grad_logits.row(row));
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

}  // namespace drawbar::fused
#endif
