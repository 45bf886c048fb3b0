#include "layer/chunked_head.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <torch/csrc/autograd/custom_function.h>

namespace drawbar::nn {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Tensor cores need rows of a multiple of 16 bytes, and GPT-2's vocabulary is odd.
at::Tensor with_round_length(const at::Tensor& table) {
  constexpr int64_t multiple = 8;
  const int64_t missing = (multiple - (table.size(0) % multiple)) % multiple;
  return missing > 0 ? at::constant_pad_nd(table, {0, 0, 0, missing}) : table;
}

at::Tensor logits_of(const at::Tensor& x, const at::Tensor& padded, int64_t vocabulary) {
  const at::Tensor logits = x.mm(padded.t()).to(c10::promoteTypes(x.scalar_type(), at::kFloat));
  logits.narrow(1, vocabulary, padded.size(0) - vocabulary).fill_(-HUGE_VAL);
  return logits;
}

struct ChunkedHead : torch::autograd::Function<ChunkedHead> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& table,
                            const at::Tensor& targets, int64_t rows) {
    context->save_for_backward({x, table, targets});
    context->saved_data["rows"] = rows;
    const at::Tensor padded = with_round_length(table);
    std::vector<at::Tensor> losses;
    for (int64_t first = 0; first < x.size(0); first += rows) {
      const at::Tensor logits = logits_of(x.slice(0, first, first + rows), padded, table.size(0));
      losses.push_back(at::cross_entropy_loss(logits.narrow(1, 0, table.size(0)), targets.slice(0, first, first + rows),
                                              {}, at::Reduction::None));
    }
    return at::cat(losses);
  }

  static variable_list backward(AutogradContext* context, const variable_list& given) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "the chunked loss head has no second derivative");
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor padded = with_round_length(saved[1]);
    const at::Tensor weights = given[0].mul(saved[2].ge(0)).unsqueeze(1);
    const int64_t rows = context->saved_data["rows"].toInt();
    std::vector<at::Tensor> of_x;
    at::Tensor of_table;
    for (int64_t first = 0; first < x.size(0); first += rows) {
      const auto chunk = [&](const at::Tensor& all) { return all.slice(0, first, first + rows); };
      const at::Tensor of_logits = logits_of(chunk(x), padded, saved[1].size(0))
                                       .softmax(1)
                                       .mul_(chunk(weights))
                                       .scatter_add_(1, chunk(saved[2]).clamp_min(0).unsqueeze(1), chunk(weights).neg())
                                       .to(x.scalar_type());
      of_x.push_back(of_logits.mm(padded));
      if (!context->needs_input_grad(1)) continue;
      // The chunks are summed in fp32, since a 16-bit sum would be rounded again with each.
      const at::Tensor term = of_logits.t().mm(chunk(x));
      of_table = of_table.defined() ? of_table.add_(term) : term.to(c10::promoteTypes(x.scalar_type(), at::kFloat));
    }
    if (of_table.defined()) of_table = of_table.narrow(0, 0, saved[1].size(0)).to(x.scalar_type());
    return {at::cat(of_x), of_table, {}, {}};
  }
};

}  // namespace

at::Tensor chunked_cross_entropy(const at::Tensor& x, const at::Tensor& table, const at::Tensor& targets,
                                 int64_t most_logits) {
  constexpr int64_t fewest_rows = 64;
  return ChunkedHead::apply(x, table, targets, std::max(fewest_rows, most_logits / table.size(0)));
}

}  // namespace drawbar::nn
