#include "sparse/device_rows.hpp"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/segment_reduce.h>

#include <span>

#include "drawbar/error.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::sparse {
namespace {

at::Tensor tensor_of(const drawbar_matrix& matrix) {
  return tensor::view_of(matrix.buffer).as_strided({matrix.rows, matrix.width}, {matrix.stride, 1});
}

template <class T>
at::Tensor list_of(const T* items, int64_t count) {
  return at::from_blob(const_cast<T*>(items), {count}, c10::CppTypeToScalarType<T>::value);
}

// The row numbers are checked on the host, since a GPU's assertion would not say which one is wrong.
at::Tensor pick_rows(const drawbar_matrix& matrix, const int64_t* numbers, int64_t count) {
  for (const int64_t number : std::span(numbers, static_cast<size_t>(count))) {
    if (number < 0 || number >= matrix.rows)
      throw Error("there is no row " + std::to_string(number) + " among " + std::to_string(matrix.rows));
  }
  const at::Tensor all = tensor_of(matrix);
  return all.index_select(0, tensor::upload(list_of(numbers, count), all.device()));
}

}  // namespace

// Unlike index_add, segment_reduce adds in a fixed order.
void mix_rows_on_device(const drawbar_row_mix& mix) {
  const at::Tensor to = tensor_of(mix.to);
  if (to.numel() == 0) return;
  const int64_t first = mix.starts != nullptr ? mix.starts[0] : 0;
  const int64_t count = mix.starts != nullptr ? mix.starts[mix.to.rows] - first : mix.to.rows;
  if (count == 0) return void(to.zero_());
  at::Tensor terms = mix.sources != nullptr ? pick_rows(mix.from, mix.sources + first, count)
                                            : tensor_of(mix.from).narrow(0, first, count);
  if (mix.weights != nullptr)
    terms = terms.to(at::kFloat).mul(tensor::upload(list_of(mix.weights + first, count), terms.device()).unsqueeze(1));
  if (mix.starts != nullptr) {
    const at::Tensor offsets = tensor::upload(list_of(mix.starts, mix.to.rows + 1).sub(first), terms.device());
    terms = at::segment_reduce(terms.to(at::kFloat).contiguous(), "sum", {}, {}, offsets, 0, true, 0);
  }
  to.copy_(terms);
}

void multiply_rows_on_device(const drawbar_row_products& request) {
  if (request.count == 0) return;
  const at::Tensor a = pick_rows(request.a, request.a_rows, request.count).to(at::kFloat);
  const at::Tensor b = pick_rows(request.b, request.b_rows, request.count).to(a.options());
  list_of(request.products, request.count).copy_(a.mul(b).sum(1));
}

}  // namespace drawbar::sparse
