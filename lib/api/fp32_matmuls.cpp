// The kernel is registered under BackendSelect, the last dispatch key before the CPU's. So it runs below autograd and
// autocast, replaces none of LibTorch's kernels, and can redispatch to them.
#include "api/fp32_matmuls.hpp"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <mutex>

#include "drawbar/machine.hpp"

namespace drawbar::runtime {
namespace {

constexpr std::array upcast_operators{"mm",
                                      "mm.out",
                                      "addmm",
                                      "addmm_",
                                      "addmm.out",
                                      "bmm",
                                      "bmm.out",
                                      "baddbmm",
                                      "baddbmm_",
                                      "baddbmm.out",
                                      "convolution",
                                      "convolution_backward",
                                      "_scaled_dot_product_flash_attention_for_cpu",
                                      "_scaled_dot_product_flash_attention_for_cpu_backward"};

std::atomic<int> bf16_users = 0;
std::atomic<int> fp16_users = 0;

bool is_upcast(at::ScalarType dtype) {
  return (dtype == at::kBFloat16 && bf16_users > 0) || (dtype == at::kHalf && fp16_users > 0);
}

bool holds_tensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

// Attention has these in fp32 beside its 16-bit tensors.
bool may_be_fp32(const c10::Argument& argument) {
  return argument.name() == "logsumexp" || argument.name() == "attn_mask";
}

// A call with mixed dtypes goes to LibTorch unchanged, so that it fails here as it would on any other machine. So does
// the product of a single row, as in text generation, which takes less time than casting the matrix.
bool should_upcast(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  if (!holds_tensor(arguments[0]) || !is_upcast(arguments[0].toTensor().scalar_type())) return false;
  for (size_t i = 1; i < arguments.size(); ++i) {
    if (!holds_tensor(arguments[i]) || may_be_fp32(schema.arguments()[i])) continue;
    if (arguments[i].toTensor().dtype() != arguments[0].toTensor().dtype()) return false;
    if (schema.arguments()[i].name() != "mat2") continue;
    if (const at::Tensor& left = arguments[i - 1].toTensor(); left.dim() == 2 && left.size(0) == 1) return false;
  }
  return true;
}

void run_in_fp32(const c10::OperatorHandle& operation, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  const c10::FunctionSchema& schema = operation.schema();
  const size_t count = schema.arguments().size();
  if (keys.highestPriorityTypeId() != c10::DispatchKey::CPU || !should_upcast(schema, torch::jit::last(*stack, count)))
    return operation.redispatchBoxed(keys, stack);

  const c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                          c10::autocast_dispatch_keyset);
  const size_t first = stack->size() - count;
  const at::ScalarType dtype = (*stack)[first].toTensor().scalar_type();
  at::Tensor target;  // of an in-place or `out` call
  for (size_t i = 0; i < count; ++i) {
    c10::IValue& argument = (*stack)[first + i];
    if (!holds_tensor(argument) || argument.toTensor().scalar_type() != dtype) continue;
    if (schema.arguments()[i].alias_info() != nullptr) target = argument.toTensor();
    argument = argument.toTensor().to(at::kFloat);
  }
  operation.redispatchBoxed(keys, stack);
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    c10::IValue& result = (*stack)[first + i];
    if (!holds_tensor(result) || may_be_fp32(schema.returns()[i])) continue;
    const at::Tensor exact = result.toTensor();
    if (target.defined() && target.sizes() != exact.sizes()) target.resize_(exact.sizes());
    result = target.defined() ? target.copy_(exact) : exact.to(dtype);
  }
}

// The registration is never undone, since another thread may be inside the dispatcher, also at exit.
void register_kernels() {
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  for (const char* name : upcast_operators)
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<run_in_fp32>());
}

}  // namespace

Fp32Matmuls::Fp32Matmuls(at::ScalarType dtype) {
  if (dtype == at::kHalf) users_ = &fp16_users;
  if (dtype == at::kBFloat16 && !cpu_has_fast_bf16()) users_ = &bf16_users;
  if (users_ == nullptr) return;
  static std::once_flag registered;
  std::call_once(registered, register_kernels);
  ++*users_;
}

Fp32Matmuls::~Fp32Matmuls() {
  if (users_ != nullptr) --*users_;
}

}  // namespace drawbar::runtime
