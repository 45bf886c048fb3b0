#include "product.hpp"

#include <omp.h>

#include <drawbar/sdk/plugin.hpp>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>

#include "rows.hpp"

namespace drawbar::fused {
namespace {

constexpr size_t most_plans = 1024;

dnnl::memory::desc describe(const Matrix& matrix, int64_t stack, bool is_stacked) {
  const auto type = matrix.values.is_bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
  dnnl::memory::dims shape{matrix.rows, matrix.columns};
  dnnl::memory::dims strides{matrix.stride, 1};
  if (matrix.is_transposed) std::ranges::reverse(strides);
  if (is_stacked) {
    shape.insert(shape.begin(), stack);
    strides.insert(strides.begin(), matrix.stack_stride);
  }
  return {shape, type, strides};
}

// oneDNN's code for products of one form.
class Plan {
 public:
  Plan(const dnnl::engine& engine, const Product& product) {
    const auto add = [&](int role, const Matrix& matrix, int64_t stack) {
      const dnnl::memory memory(describe(matrix, stack, product.stack > 1), engine, nullptr);
      return arguments_.emplace(role, memory).first->second.get_desc();
    };
    dnnl::post_ops afterwards;
    if (product.adds) afterwards.append_sum();
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(afterwards);
    const dnnl::matmul::primitive_desc description(
        engine, add(DNNL_ARG_SRC, product.left, product.stack), add(DNNL_ARG_WEIGHTS, product.right, product.stack),
        product.bias ? add(DNNL_ARG_BIAS, {product.bias, 1, product.to.columns}, 1) : dnnl::memory::desc(),
        add(DNNL_ARG_DST, product.to, product.stack), attributes, true);
    sdk::require(static_cast<bool>(description), "oneDNN cannot multiply this type on this CPU; use fp32");
    code_ = dnnl::matmul(description);
  }

  void run(const dnnl::stream& stream, const Product& product) {
    arguments_.at(DNNL_ARG_SRC).set_data_handle(product.left.values.data);
    arguments_.at(DNNL_ARG_WEIGHTS).set_data_handle(product.right.values.data);
    arguments_.at(DNNL_ARG_DST).set_data_handle(product.to.values.data);
    if (product.bias) arguments_.at(DNNL_ARG_BIAS).set_data_handle(product.bias.data);
    code_.execute(stream, arguments_);
  }

 private:
  std::unordered_map<int, dnnl::memory> arguments_;
  dnnl::matmul code_;
};

auto form_of(const Matrix& matrix) {
  return std::tuple(matrix.values.is_bf16, matrix.rows, matrix.columns, matrix.stride, matrix.is_transposed,
                    matrix.stack_stride);
}

auto form_of(const Product& product) {
  return std::tuple(form_of(product.to), form_of(product.left), form_of(product.right), static_cast<bool>(product.bias),
                    product.bias.is_bf16, product.adds, product.stack, omp_get_max_threads());
}

// LibTorch's fp32 products are MKL's, whose large ones beat oneDNN's on Intel's CPUs, and only there.
bool suits_host([[maybe_unused]] const Product& product) {
#ifdef __x86_64__
  constexpr int64_t large = 1 << 26;
  return __builtin_cpu_is("intel") && !product.left.values.is_bf16 && !product.to.values.is_bf16 &&
         product.to.rows * product.to.columns * product.left.columns >= large;
#else
  return false;
#endif
}

drawbar_buffer buffer_of(const Matrix& matrix) {
  return {matrix.values.data, matrix.rows * matrix.columns, DRAWBAR_FP32, {DRAWBAR_CPU, 0}};
}

}  // namespace

void multiply(const Product& product) {
  // A plan may run only on the thread that made it.
  static thread_local const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  static thread_local dnnl::stream stream(engine);
  static thread_local std::map<decltype(form_of(product)), Plan> plans;
  if (plans.size() > most_plans) plans.clear();
  plans.try_emplace(form_of(product), engine, product).first->second.run(stream, product);
  stream.wait();
}

void multiply_dense(const drawbar_host& host, const Product& product) {
  if (!suits_host(product) || (product.bias && product.adds)) return multiply(product);
  const Matrix& to = product.to;
  if (product.bias) {
    for_each_band(host, to.rows, [&](Band band) {
      for (int64_t row = band.first; row < band.end; ++row) copy_values(to.row(row), product.bias, to.columns);
    });
  }
  const drawbar_matmul call{.struct_size = sizeof(drawbar_matmul),
                            .a = buffer_of(product.left),
                            .b = buffer_of(product.right),
                            .c = buffer_of(to),
                            .rows = to.rows,
                            .columns = to.columns,
                            .inner = product.left.columns,
                            .a_is_transposed = product.left.is_transposed ? 1 : 0,
                            .b_is_transposed = product.right.is_transposed ? 1 : 0,
                            .alpha = 1,
                            .beta = product.bias || product.adds ? 1.F : 0.F};
  sdk::check(host.matmul(&call));
}

}  // namespace drawbar::fused
