#include <omp.h>

#include <drawbar/sdk/plugin.hpp>
#include <oneapi/dnnl/dnnl.hpp>

#include "lru_cache.hpp"
#include "matmul.hpp"

namespace drawbar::fused {
namespace {

// A primitive's generated code takes most of a megabyte, and each sequence length needs other ones. So a cache holds
// only those of one step: three for each shape of linear layer, or five for each block of attention up to 1024 tokens.
constexpr size_t cached_primitives = 48;

dnnl::engine make_engine() {
  // oneDNN's own cache would keep the primitives that this plugin's has dropped. LibTorch has another copy of oneDNN.
  dnnl::set_primitive_cache_capacity(0);
  return {dnnl::engine::kind::cpu, 0};
}

dnnl::memory::desc describe(const Matrix& matrix, int64_t batch, bool is_batched) {
  const auto type = matrix.values.is_bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
  dnnl::memory::dims shape{matrix.rows, matrix.columns};
  dnnl::memory::dims strides{matrix.stride, 1};
  if (matrix.is_transposed) std::ranges::reverse(strides);
  if (is_batched) {
    shape.insert(shape.begin(), batch);
    strides.insert(strides.begin(), matrix.batch_stride);
  }
  return {shape, type, strides};
}

// A oneDNN matmul primitive for one combination of shapes, strides and types.
class CachedPrimitive {
 public:
  CachedPrimitive(const dnnl::engine& engine, const Matmul& op) {
    const auto add = [&](int role, const Matrix& matrix, int64_t batch) {
      const dnnl::memory memory(describe(matrix, batch, op.batch > 1), engine, nullptr);
      return arguments_.emplace(role, memory).first->second.get_desc();
    };
    dnnl::post_ops post_ops;
    if (op.accumulate) post_ops.append_sum();
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(post_ops);
    const dnnl::matmul::primitive_desc description(
        engine, add(DNNL_ARG_SRC, op.left, op.batch), add(DNNL_ARG_WEIGHTS, op.right, op.batch),
        op.bias ? add(DNNL_ARG_BIAS, {op.bias, 1, op.out.columns}, 1) : dnnl::memory::desc(),
        add(DNNL_ARG_DST, op.out, op.batch), attributes, true);
    sdk::require(static_cast<bool>(description), "oneDNN cannot multiply this type on this CPU; use fp32");
    primitive_ = dnnl::matmul(description);
  }

  void run(const dnnl::stream& stream, const Matmul& op) {
    arguments_.at(DNNL_ARG_SRC).set_data_handle(op.left.values.data);
    arguments_.at(DNNL_ARG_WEIGHTS).set_data_handle(op.right.values.data);
    arguments_.at(DNNL_ARG_DST).set_data_handle(op.out.values.data);
    if (op.bias) arguments_.at(DNNL_ARG_BIAS).set_data_handle(op.bias.data);
    primitive_.execute(stream, arguments_);
  }

 private:
  std::unordered_map<int, dnnl::memory> arguments_;
  dnnl::matmul primitive_;
};

auto cache_key(const Matrix& matrix) {
  return std::tuple(matrix.values.is_bf16, matrix.rows, matrix.columns, matrix.stride, matrix.is_transposed,
                    matrix.batch_stride);
}

auto cache_key(const Matmul& op) {
  return std::tuple(cache_key(op.out), cache_key(op.left), cache_key(op.right), static_cast<bool>(op.bias),
                    op.bias.is_bf16, op.accumulate, op.batch, omp_get_max_threads());
}

}  // namespace

void onednn_matmul(const Matmul& op) {
  // A primitive may run only on the thread that created it.
  static thread_local const dnnl::engine engine = make_engine();
  static thread_local dnnl::stream stream(engine);
  using Cache = LruCache<decltype(cache_key(op)), CachedPrimitive>;
  static thread_local Cache of_layers(cached_primitives);
  static thread_local Cache of_attention(cached_primitives);
  (op.batch > 1 ? of_attention : of_layers).get(cache_key(op), engine, op).run(stream, op);
  stream.wait();
}

}  // namespace drawbar::fused
