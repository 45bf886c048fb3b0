// These kernels sit in front of the operations that a lookup's backward calls, as those of fp32_matmuls.cpp do. Most of
// them move each row's sum to its first lookup and zero the others, so that LibTorch's own kernel has nothing left to
// round. That saves making the whole table's gradient in fp32.
#include "api/fp32_lookups.hpp"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <atomic>
#include <boost/unordered/unordered_flat_map.hpp>
#include <mutex>
#include <span>

namespace drawbar::runtime {
namespace {

using Arguments = std::span<c10::IValue>;

std::atomic<int> lookup_users = 0;

bool is_narrow(const at::Tensor& terms) {
  return lookup_users > 0 && terms.defined() && terms.is_cpu() && terms.layout() == at::kStrided &&
         (terms.scalar_type() == at::kBFloat16 || terms.scalar_type() == at::kHalf) && terms.numel() > 0;
}

// The distinct rows of a list of lookups, numbered in the order in which they first come.
struct Repeats {
  at::Tensor numbers;  // of each lookup's row
  at::Tensor firsts;   // each row's first lookup
};

// Returns nothing if no row comes more than twice, since a sum of two terms is rounded only once anyway.
std::optional<Repeats> find_repeats(const at::Tensor& rows) {
  if (rows.numel() <= 2 || !rows.is_cpu() || !c10::isIntegralType(rows.scalar_type(), false)) return std::nullopt;
  const at::Tensor numbers = rows.flatten().to(at::kLong, false, true);
  const at::Tensor firsts = at::empty({numbers.numel()}, numbers.options());
  auto* const first_of = firsts.data_ptr<int64_t>();
  boost::unordered_flat_map<int64_t, std::pair<int64_t, int64_t>> seen;  // a row's number, and how often it has come
  int64_t most = 0;
  for (int64_t lookup = 0; int64_t& row : std::span(numbers.data_ptr<int64_t>(), static_cast<size_t>(rows.numel()))) {
    auto& [number, count] = seen.try_emplace(row, std::ssize(seen), 0).first->second;
    if (count == 0) first_of[number] = lookup;
    most = std::max(most, ++count);
    row = number;
    ++lookup;
  }
  return most > 2 ? std::optional(Repeats{numbers, firsts.narrow(0, 0, std::ssize(seen))}) : std::nullopt;
}

// From `dim` on, `terms` has the dimensions of `rows`. If not, it is left as it is, for LibTorch to broadcast or
// refuse.
void sum_repeats(c10::IValue& argument, int64_t dim, const at::Tensor& rows) {
  const at::Tensor terms = argument.toTensor();
  if (dim < 0 || dim + rows.dim() > terms.dim()) return;
  if (terms.sizes().slice(static_cast<size_t>(dim), rows.sizes().size()) != rows.sizes()) return;
  const std::optional<Repeats> repeats = find_repeats(rows);
  if (!repeats) return;
  const at::Tensor wide = terms.to(at::kFloat).flatten(dim, dim + rows.dim() - 1);
  std::vector<int64_t> shape = wide.sizes().vec();
  shape[static_cast<size_t>(dim)] = repeats->firsts.numel();
  const at::Tensor sums = wide.new_zeros(shape).index_add_(dim, repeats->numbers, wide).to(terms.scalar_type());
  argument = terms.new_zeros(wide.sizes()).index_copy_(dim, repeats->firsts, sums).view(terms.sizes());
}

// The arguments are the gradient and the indices. Those of a tracer or of vmap have no values to read.
void prepare_embedding(Arguments arguments) {
  const at::Tensor& rows = arguments[1].toTensor();
  if (is_narrow(arguments[0].toTensor()) && !at::areAnyTensorSubclassLike({arguments[0].toTensor(), rows}))
    sum_repeats(arguments[0], 0, rows);
}

// The arguments are the table, the dimension, the indices and the terms.
void prepare_index_add(Arguments arguments) {
  const at::Tensor& terms = arguments[3].toTensor();
  const int64_t dim = arguments[1].toInt();
  if (is_narrow(terms)) sum_repeats(arguments[3], dim < 0 ? dim + terms.dim() : dim, arguments[2].toTensor());
}

// The arguments are the table, the flat indices, the terms, and whether they are added.
void prepare_put(Arguments arguments) {
  const int64_t count = arguments[0].toTensor().numel();
  if (arguments[3].toBool() && is_narrow(arguments[2].toTensor()) && count > 0)
    sum_repeats(arguments[2], 0, arguments[1].toTensor().remainder(count));
}

// The arguments are the table, an index or none for each dimension, the terms, and whether they are added.
void prepare_index_put(Arguments arguments) {
  const at::Tensor& table = arguments[0].toTensor();
  if (!arguments[3].toBool() || !is_narrow(arguments[2].toTensor()) || table.numel() == 0) return;
  const auto is_mask = [](const at::Tensor& index) { return index.element_size() == 1; };
  std::vector<at::Tensor> indices;  // a mask counts as one for each of its dimensions
  bool has_only_masks = true;
  for (const c10::IValue& entry : arguments[1].toListRef()) {
    has_only_masks = has_only_masks && (!entry.isTensor() || !entry.toTensor().defined() || is_mask(entry.toTensor()));
  }
  if (has_only_masks) return;
  for (const c10::IValue& entry : arguments[1].toListRef()) {
    const at::Tensor index = entry.isTensor() ? entry.toTensor() : at::Tensor();
    std::ranges::copy(index.defined() && is_mask(index) ? index.nonzero().unbind(1) : std::vector{index},
                      std::back_inserter(indices));
  }
  if (std::ssize(indices) > table.dim()) return;

  at::Tensor rows;
  std::vector<int64_t> dims;
  for (int64_t dim = 0; const at::Tensor& index : indices) {
    if (index.defined()) {
      const at::Tensor own = index.to(at::kLong).remainder(table.size(dim));
      rows = dims.empty() ? own : rows.mul(table.size(dim)).add(own);
      dims.push_back(dim);
    }
    ++dim;
  }
  if (dims.empty() || arguments[2].toTensor().dim() != table.dim() - std::ssize(dims) + rows.dim()) return;
  // As in NumPy, the indices' dimensions come first if a slice stands between two indices.
  sum_repeats(arguments[2], dims.back() - dims.front() < std::ssize(dims) ? dims.front() : 0, rows);
}

c10::DispatchKeySet below_backend_select(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

Arguments arguments_of(const c10::OperatorHandle& operation, torch::jit::Stack& stack) {
  return std::span(stack).last(operation.schema().arguments().size());
}

template <void (*prepare)(Arguments)>
void run_prepared(const c10::OperatorHandle& operation, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  prepare(arguments_of(operation, *stack));
  operation.redispatchBoxed(below_backend_select(keys), stack);
}

// A bag's gradient serves several rows, so it cannot be moved to one. LibTorch's kernel runs in fp32 instead, on a
// table of only the rows that are used. In the mode "max" it calls index_add_, which has a kernel of its own here.
void run_bag_backward(const c10::OperatorHandle& operation, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  enum : uint8_t { gradient = 0, indices = 1, row_count = 5, mode = 7, lookup_weights = 8, padding_row = 9 };
  constexpr int64_t max_mode = 2;
  const Arguments arguments = arguments_of(operation, *stack);
  const at::Tensor narrow = arguments[gradient].toTensor();
  const at::Tensor rows = arguments[indices].toTensor();
  const auto repeats = is_narrow(narrow) && arguments[mode].toInt() != max_mode ? find_repeats(rows) : std::nullopt;
  if (!repeats) return operation.redispatchBoxed(below_backend_select(keys), stack);

  const at::Tensor used = rows.flatten().index_select(0, repeats->firsts).to(at::kLong);
  const at::Tensor table = narrow.new_zeros({arguments[row_count].toSymInt().expect_int(), narrow.size(1)});
  const at::Tensor padding = used.eq(arguments[padding_row].toInt()).nonzero();
  arguments[gradient] = narrow.to(at::kFloat);
  arguments[indices] = repeats->numbers.to(rows.scalar_type()).view(rows.sizes());
  arguments[row_count] = used.numel();
  arguments[padding_row] = padding.numel() > 0 ? padding.item<int64_t>() : -1;
  if (c10::IValue& weights = arguments[lookup_weights]; weights.isTensor() && weights.toTensor().defined())
    weights = weights.toTensor().to(at::kFloat);
  operation.redispatchBoxed(below_backend_select(keys), stack);
  stack->back() = table.index_copy_(0, used, stack->back().toTensor().to(narrow.scalar_type()));
}

// The registration is never undone, since another thread may be inside the dispatcher, also at exit.
void register_lookup_kernels() {
  using torch::CppFunction;
  static auto* const library = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  const auto add = [](const char* name, CppFunction kernel, c10::DispatchKey key = c10::DispatchKey::BackendSelect) {
    library->impl(name, torch::dispatch(key, std::move(kernel)));
  };
  for (const char* name : {"embedding_dense_backward", "embedding_sparse_backward"})
    add(name, CppFunction::makeFromBoxedFunction<run_prepared<prepare_embedding>>());
  // Autograd would take this operation apart before it reached BackendSelect.
  add("embedding_sparse_backward", CppFunction::makeFromBoxedFunction<run_prepared<prepare_embedding>>(),
      c10::DispatchKey::AutogradCPU);
  add("_embedding_bag_dense_backward", CppFunction::makeFromBoxedFunction<run_bag_backward>());
  for (const char* name : {"index_add", "index_add_"})
    add(name, CppFunction::makeFromBoxedFunction<run_prepared<prepare_index_add>>());
  add("put_", CppFunction::makeFromBoxedFunction<run_prepared<prepare_put>>());
  add("_index_put_impl_", CppFunction::makeFromBoxedFunction<run_prepared<prepare_index_put>>());
}

}  // namespace

Fp32Lookups::Fp32Lookups() {
  static std::once_flag registered;
  std::call_once(registered, register_lookup_kernels);
  ++lookup_users;
}

Fp32Lookups::~Fp32Lookups() { --lookup_users; }

}  // namespace drawbar::runtime
