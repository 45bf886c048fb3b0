#include "machine/kernel_check.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"
#include "host/optimizer.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::machine {
namespace {

// Returns how a first update on that device changes a small matrix.
at::Tensor first_update(const host::Optimizer& optimizer, at::Device device) {
  constexpr std::array<int64_t, 2> shape{70, 65};
  constexpr int64_t count = shape[0] * shape[1];
  const drawbar_parameter parameter{sizeof(drawbar_parameter), "layers.0.weight", shape.data(), 2, count};
  const drawbar_needs needs = optimizer.needs(parameter);
  const at::ScalarType type = optimizer.takes(DRAWBAR_BF16) ? at::kBFloat16 : at::kFloat;
  const auto zeros = [&](int64_t length, at::ScalarType dtype) { return at::zeros({length}, dtype).to(device); };

  const at::Tensor before = at::arange(count, at::kFloat).sin().div(10).to(type).to(at::kFloat);
  const at::Tensor gradient = at::arange(count, at::kFloat).cos().to(device, type);
  const at::Tensor weight = before.to(device, type, false, true);
  const bool has_master = host::has_master(needs, tensor::abi_type(type));
  const at::Tensor master = has_master ? weight.to(at::kFloat) : weight;
  const at::Tensor sums = zeros(optimizer.sum_count() + needs.extra_sums, at::kDouble);
  std::vector<at::Tensor> slots;
  std::vector<float*> state;
  for (const drawbar_slot& slot : optimizer.slots()) {
    const int64_t length = optimizer.value_count(slots.size(), needs, count);
    slots.push_back(zeros(length, tensor::scalar_type(slot.type)));
    state.push_back(length > 0 ? static_cast<float*>(slots.back().data_ptr()) : nullptr);
  }
  const drawbar_slice slice{sizeof(drawbar_slice),
                            &parameter,
                            0,
                            count,
                            tensor::buffer_of(gradient),
                            has_master ? master.data_ptr<float>() : nullptr,
                            tensor::buffer_of(weight),
                            state.data(),
                            sums.data_ptr<double>(),
                            0,
                            nullptr,
                            0};

  // The config's rate may be too small to change a weight.
  host::Options options = optimizer.choice().options;
  if (host::Option* rate = host::find_option(options, "lr")) rate->number = 0.01;
  const host::OptionView view(options);
  std::vector<double> model_state(optimizer.model_state_count());
  const drawbar_device place = tensor::abi_device(device);
  const drawbar_step step{
      sizeof(drawbar_step), optimizer.choice().services, 1, view.get(), 0.5F, place, tensor::current_stream(place), 0,
      model_state.data()};
  const std::array slices{&slice};
  optimizer.measure(step, slices);
  const at::Tensor totals = sums.cpu();
  optimizer.combine_model(step, totals.const_data_ptr<double>(), model_state.data());
  optimizer.combine(step, parameter, slice.sums, slice.state);
  optimizer.update(step, slices);
  return master.cpu().to(at::kFloat).sub(before);
}

std::optional<std::string> fault_on(at::Device gpu, const host::Optimizer& optimizer) {
  const at::Tensor expected = first_update(optimizer, at::kCPU);
  try {
    const at::Tensor error = first_update(optimizer, gpu).sub(expected);
    if (error.abs().sum().item<double>() <= 1e-4 * expected.abs().sum().item<double>()) return std::nullopt;
    return "it gives other weights than on the CPU";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

host::Choice checked_on(at::Device device, host::Choice optimizer) {
  if (device.is_cpu() || !host::updates_on_gpu(optimizer.plugin)) return optimizer;
  if (const std::optional<std::string> fault = fault_on(device, host::Optimizer(optimizer))) {
    util::warn("the optimizer " + optimizer.plugin.name() + " cannot use this GPU (" + *fault +
               "); build it again with an nvcc that suits the GPU and its driver");
    drawbar_plugin descriptor = optimizer.plugin.descriptor();
    descriptor.capabilities &= ~DRAWBAR_TAKES_CUDA;
    optimizer.plugin = {descriptor, optimizer.plugin.file()};
  }
  return optimizer;
}

}  // namespace drawbar::machine
