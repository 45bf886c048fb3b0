// The dispatcher's fallback for lazy tensors. It runs above autograd, so backward sees the lazy tensors too.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include "access/lender.hpp"
#include "drawbar/error.hpp"
#include "drawbar/lazy_tensor.hpp"
#include "engine/autograd.hpp"
#include "tensor/buffer.hpp"

namespace drawbar {
namespace {

using tensor::LazyStorage;
using tensor::Lender;
using torch::jit::Stack;

// The name without its namespace, and without the prefix of an operation on lists.
std::string_view short_name(const c10::OperatorHandle& operation) {
  const std::string_view name = operation.schema().name();
  for (const std::string_view prefix : {"aten::_foreach_", "aten::"}) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

// A view needs no values. An operation that may either make one or copy, such as `reshape`, comes back for the copy.
bool needs_values(const c10::OperatorHandle& operation) {
  const std::string_view name = short_name(operation);
  const c10::AliasInfo* alias = operation.schema().arguments().at(0).alias_info();
  if (alias != nullptr && (!alias->isWrite() || operation.hasTag(at::Tag::inplace_view))) return false;
  return !name.starts_with("new_") && !name.ends_with("_like") && name != "_has_compatible_shallow_copy_type" &&
         name != "is_same_size" && name != "result_type";
}

void lend(at::ArrayRef<c10::IValue> arguments, bool pins) {
  std::vector<std::pair<std::shared_ptr<Lender>, std::vector<size_t>>> wanted;
  const auto visit = [&](const c10::IValue& value) {
    const LazyStorage* storage =
        value.isTensor() && is_lazy(value.toTensor()) ? LazyStorage::of(value.toTensor()) : nullptr;
    if (storage == nullptr) return false;
    const std::shared_ptr<Lender> lender = storage->lender.lock();
    if (!lender && !storage->values().defined()) throw Error(storage->absence());
    if (!lender) return false;
    auto known = std::ranges::find(wanted, lender, [](const auto& entry) { return entry.first; });
    if (known == wanted.end()) known = wanted.insert(known, {lender, {}});
    known->second.push_back(storage->index);
    return false;
  };
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor() || argument.isList()) argument.visit(visit);
  }
  for (const auto& [lender, indices] : wanted) lender->lend(indices, pins);
}

// One call of an operation, with its arguments at the end of the stack.
class Call {
 public:
  Call(const c10::OperatorHandle& operation, Stack& stack) : operation_(&operation), stack_(&stack) {}

  at::ArrayRef<c10::IValue> arguments() const { return torch::jit::last(*stack_, schema().arguments().size()); }
  bool is_on_lists() const { return schema().name().starts_with("aten::_foreach_"); }

  // Runs an operation on lists once for each element, so that only one is gathered at a time.
  bool run_apart() const {
    const auto has_dimensions = [](const c10::IValue& value) { return value.isTensor() && value.toTensor().dim() > 0; };
    if (!is_on_lists() || arguments()[0].toListRef().size() < 2 || std::ranges::any_of(arguments(), has_dimensions))
      return false;
    std::vector<at::Tensor> results;
    for (size_t i = 0; i < arguments()[0].toListRef().size(); ++i) {
      Stack one(arguments().begin(), arguments().end());
      for (c10::IValue& value : one) {
        if (!value.isList()) continue;
        const c10::impl::GenericList element(value.toList().elementType());
        element.push_back(value.toList().get(i));
        value = element;
      }
      operation_->callBoxed(one);
      if (!one.empty()) results.push_back(one[0].toTensorList().get(0));
    }
    finish(results);
    return true;
  }

  // A tensor's norm, scaling it and zeroing it are all that clipping and zero_grad need.
  bool run_without_values() const {
    const c10::IValue first = arguments()[0];
    const c10::IValue self = is_on_lists() && first.toListRef().size() == 1 ? first.toListRef()[0] : first;
    if (!self.isTensor() || !is_lazy(self.toTensor()) || !tensor::covers_storage(self.toTensor())) return false;
    const at::Tensor& whole = self.toTensor();
    const LazyStorage& storage = *LazyStorage::of(whole);
    const std::shared_ptr<Lender> lender = storage.lender.lock();
    if (!lender || whole.requires_grad() || !whole.is_floating_point()) return false;

    const std::string_view name = short_name(*operation_);
    at::Tensor result = whole;
    if (name == "zero_") {
      if (!lender->zero(storage.index)) return false;
    } else if (const std::optional<double> other = factor(); other && (name == "mul_" || name == "div_")) {
      if (!lender->scale(storage.index, name == "mul_" ? *other : 1 / *other)) return false;
    } else {
      const std::optional<double> norm = is_2_norm(name) ? lender->norm_of(storage.index) : std::nullopt;
      if (!norm) return false;
      const c10::IValue type = named("dtype");
      result = at::scalar_tensor(*norm, at::kDouble)
                   .to(whole.device(), type.isNone() ? whole.scalar_type() : type.toScalarType());
    }
    is_on_lists() ? finish(std::vector{result}) : finish(result);
    return true;
  }

  // `numpy` and `tolist` resolve a tensor's flags just before they address its memory.
  bool give_memory() const {
    const std::string_view name = short_name(*operation_);
    if ((name != "resolve_conj" && name != "resolve_neg") || arguments()[0].toTensor().requires_grad()) return false;
    finish(values_of(arguments()[0].toTensor()));
    return true;
  }

 private:
  const c10::FunctionSchema& schema() const { return operation_->schema(); }

  // An argument that the operation lacks counts as None.
  c10::IValue named(std::string_view name) const {
    const std::optional<int> place = schema().argumentIndexWithName(name);
    return place ? arguments()[static_cast<size_t>(*place)] : c10::IValue();
  }

  std::optional<double> factor() const {
    const std::string_view name = short_name(*operation_);
    if (arguments().size() != 2 || (name != "mul_" && name != "div_")) return std::nullopt;
    const c10::IValue other = arguments()[1];
    if (other.isScalar()) return other.toScalar().toDouble();
    if (!other.isTensor() || other.toTensor().numel() != 1 || is_lazy(other.toTensor())) return std::nullopt;
    return other.toTensor().item<double>();
  }

  bool is_2_norm(std::string_view name) const {
    if (name != "norm" && name != "linalg_vector_norm" && name != "linalg_norm") return false;
    const c10::IValue order = named("ord").isNone() ? named("p") : named("ord");
    // For a matrix, linalg_norm's order 2 is the spectral norm.
    const bool is_two =
        order.isNone() || (name != "linalg_norm" && order.isScalar() && order.toScalar().toDouble() == 2);
    const bool is_over_all = named("dim").isNone() || named("dim").toListRef().empty();
    return is_two && is_over_all && named("out").isNone() && (named("keepdim").isNone() || !named("keepdim").toBool());
  }

  void finish(c10::IValue result) const {
    torch::jit::drop(*stack_, schema().arguments().size());
    if (!schema().returns().empty()) stack_->push_back(std::move(result));
  }

  const c10::OperatorHandle* operation_;
  Stack* stack_;
};

void run_on_lazy_tensors(const c10::OperatorHandle& operation, c10::DispatchKeySet keys, Stack* stack) {
  const Call call(operation, *stack);
  const bool has_values = needs_values(operation);
  bool is_done = false;
  engine::call_from_torch([&] {
    is_done = call.give_memory() || (has_values && (call.run_apart() || call.run_without_values()));
    // A collective of torch.distributed may go on after its call has returned.
    if (!is_done && has_values) lend(call.arguments(), operation.schema().name().starts_with("c10d::"));
  });
  if (is_done) return;
  const c10::impl::ExcludeDispatchKeyGuard filled(has_values ? c10::DispatchKeySet(tensor::lazy_key)
                                                             : c10::DispatchKeySet());
  operation.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, tensor::lazy_key), stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_lazy_tensors>());
}

bool is_lazy(const at::Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has(tensor::lazy_key) && LazyStorage::of(tensor) != nullptr;
}

at::Tensor values_of(const at::Tensor& tensor) {
  if (!is_lazy(tensor)) return tensor;
  lend({tensor}, true);
  const at::Tensor& values = LazyStorage::of(tensor)->values();
  const at::Tensor alone =
      tensor::wrap_memory(values.data_ptr(), {values.numel()}, values.options(), std::make_shared<at::Tensor>(values));
  return at::empty({0}, tensor.options())
      .set_(alone.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

void translate_errors_with(std::function<void(const std::exception_ptr&)> translator) {
  engine::set_error_translator(std::move(translator));
}

}  // namespace drawbar
