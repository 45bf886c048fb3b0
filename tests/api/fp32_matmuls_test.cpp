#include "api/fp32_matmuls.hpp"

#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "drawbar/machine.hpp"
#include "support/check.hpp"
#include "support/models.hpp"

namespace drawbar::test::fp32_matmuls_test {
namespace {

using Tensors = std::vector<at::Tensor>;
using Operation = std::function<at::Tensor(const Tensors&)>;

// The result and then the inputs' gradients, computed in `compute` from values that `rounding` can hold.
Tensors results_of(const Operation& operation, const std::vector<std::vector<int64_t>>& shapes, at::ScalarType rounding,
                   at::ScalarType compute) {
  Tensors inputs;
  for (const auto& shape : shapes)
    inputs.push_back(noise(shape, std::ssize(inputs)).to(rounding).to(compute).requires_grad_());
  Tensors results{operation(inputs)};
  results[0].backward(summable(results[0].sizes(), 9).to(compute));
  for (const at::Tensor& input : inputs) results.push_back(input.grad());
  return results;
}

at::Tensor attention(const Tensors& in) { return at::scaled_dot_product_attention(in[0], in[1], in[2], {}, 0, true); }

TEST_CASE("16-bit matmuls, convolutions and attention give the rounded fp32 result on a CPU that lacks the dtype") {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    if (dtype == at::kBFloat16 && cpu_has_fast_bf16()) continue;
    const runtime::Fp32Matmuls matmuls(dtype);
    const auto check = [&](const Operation& operation, const std::vector<std::vector<int64_t>>& shapes, bool is_exact) {
      const Tensors narrow = results_of(operation, shapes, dtype, dtype);
      const Tensors wide = results_of(operation, shapes, dtype, at::kFloat);
      CHECK(narrow[0].scalar_type() == dtype);
      CHECK(narrow[0].equal(wide[0].to(dtype)));
      for (size_t i = 1; i < wide.size(); ++i)
        CHECK(largest_difference(narrow[i], wide[i].to(dtype)) <= (is_exact ? 0 : 0.04));
    };
    check([](const Tensors& in) { return at::addmm(in[0], in[1], in[2]); }, {{30}, {20, 300}, {300, 30}}, true);
    check([](const Tensors& in) { return in[0].clone().addmm_(in[1], in[2]); }, {{20, 30}, {20, 300}, {300, 30}}, true);
    check([](const Tensors& in) { return at::baddbmm(in[0], in[1], in[2]); }, {{2, 9, 8}, {2, 9, 70}, {2, 70, 8}},
          true);
    check([](const Tensors& in) { return at::conv2d(in[0], in[1], in[2]); }, {{2, 8, 9, 9}, {4, 8, 3, 3}, {4}}, true);
    // Attention's backward reads the rounded result.
    check(attention, {{1, 2, 40, 16}, {1, 2, 40, 16}, {1, 2, 40, 16}}, false);

    const at::Tensor matrix = noise({20, 20}, 1).to(dtype);
    at::Tensor out = at::empty({0}, dtype);
    CHECK(at::mm_out(out, matrix, matrix).is_same(out));
    CHECK(out.equal(matrix.to(at::kFloat).mm(matrix.to(at::kFloat)).to(dtype)));
    CHECK_THROWS_AS(matrix.mm(matrix.to(at::kFloat)), c10::Error);
  }
}

TEST_CASE("matmuls run in fp32 until the last engine with 16-bit parameters ends") {
  const auto is_upcast = [] {
    const auto result_in = [](at::ScalarType dtype) {
      return results_of(attention, {{1, 2, 40, 16}, {1, 2, 40, 16}, {1, 2, 40, 16}}, at::kHalf, dtype)[0];
    };
    return result_in(at::kHalf).equal(result_in(at::kFloat).to(at::kHalf));
  };
  const Config config = config_with(0, "optimizer: {type: 'SGD'}, fp16: {enabled: true}");
  std::optional<Engine> first(std::in_place, make_parameters({{3}}), config);
  std::optional<Engine> second(std::in_place, make_parameters({{3}}), config);
  first.reset();
  CHECK(is_upcast());
  second.reset();
  CHECK_FALSE(is_upcast());
}

}  // namespace
}  // namespace drawbar::test::fp32_matmuls_test
