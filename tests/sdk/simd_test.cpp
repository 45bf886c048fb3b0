#include "simd/simd.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>

#include "support/check.hpp"
#include "support/instruction_sets.hpp"
#include "support/models.hpp"
#include "tensor/buffer.hpp"

namespace drawbar::test::simd_test {
namespace {

using tensor::buffer_of;

TEST_CASE("SIMD dtype conversions match LibTorch's at any length and alignment, and write nothing out of bounds") {
  for_each_instruction_set([] {
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
      for (const int64_t length : {0, 1, 7, 17, 129}) {
        const at::Tensor source = noise({length + 1}, length).narrow(0, 1, length);
        const at::Tensor narrowed = at::full({length + 2}, 9, type);
        simd::narrow(source.const_data_ptr<float>(), buffer_of(narrowed.narrow(0, 1, length)));
        const at::Tensor guard = at::full({1}, 9, type);
        CHECK(narrowed.equal(at::cat({guard, source.to(type), guard})));

        const at::Tensor widened = at::full({length + 1}, 9.0);
        simd::widen(buffer_of(narrowed.narrow(0, 1, length)), 0.5F, widened.data_ptr<float>());
        CHECK(widened.equal(at::cat({source.to(type).to(at::kFloat).mul(0.5), guard})));
        for (const int64_t offset : {0, 1, 15}) {
          const at::Tensor streamed = at::full({offset + length + 1}, 9.0);
          simd::widen_non_temporal(buffer_of(narrowed.narrow(0, 1, length)), streamed.data_ptr<float>() + offset);
          CHECK(streamed.equal(at::cat({at::full({offset}, 9.0), source.to(type), guard})));
        }
        CHECK(simd::sum_of_squares(buffer_of(narrowed)) ==
              near(narrowed.to(at::kDouble).square().sum().item<double>(), 1e-12));
      }
    }
  });
}

TEST_CASE("SIMD conversions round ties, subnormals and out-of-range values as LibTorch does") {
  const at::Tensor edges = at::tensor({1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 0x1p-25, 0x3p-25, 65519.0,
                                       65520.0, -1e30, 3.4e38, HUGE_VAL, -HUGE_VAL},
                                      at::kFloat);
  for_each_instruction_set([&] {
    for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
      const at::Tensor narrowed = at::full(edges.sizes(), 0, type);
      simd::narrow(edges.const_data_ptr<float>(), buffer_of(narrowed));
      CHECK(narrowed.equal(edges.to(type)));
    }
  });
}

TEST_CASE("the sum of squares is finite exactly if every element is") {
  for_each_instruction_set([] {
    CHECK(std::isfinite(simd::sum_of_squares(buffer_of(at::full({99}, 3e38)))));
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
      for (const double bad : {HUGE_VAL, std::nan("")}) {
        const at::Tensor values = at::full({17}, 1, type);
        values[16].fill_(bad);
        CHECK_FALSE(std::isfinite(simd::sum_of_squares(buffer_of(values))));
      }
    }
  });
}

}  // namespace
}  // namespace drawbar::test::simd_test
