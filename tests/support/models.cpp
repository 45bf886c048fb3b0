#include "support/models.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <malloc.h>

#include <nlohmann/json.hpp>

#include "api/cpu_allocator.hpp"
#include "drawbar/world.hpp"
#include "support/scratch.hpp"

namespace drawbar::test {

at::Tensor noise(at::IntArrayRef shape, int64_t seed) {
  return at::empty(shape).normal_(0, 1, at::detail::createCPUGenerator(static_cast<uint64_t>(seed)));
}

at::Tensor summable(at::IntArrayRef shape, int64_t seed) {
  return noise(shape, seed).mul(4).round().clamp(-8, 8).div(8);
}

NamedTensors make_parameters(const std::vector<std::vector<int64_t>>& shapes) {
  NamedTensors model;
  for (const auto& shape : shapes) {
    const int64_t index = std::ssize(model.parameters);
    model.parameters.emplace_back("p" + std::to_string(index), noise(shape, 7000 + index).requires_grad_());
  }
  return model;
}

at::Tensor loss_with_gradients(const NamedTensors& model, const std::function<at::Tensor(size_t)>& gradient_of) {
  at::Tensor loss = at::zeros({});
  for (size_t i = 0; i < model.parameters.size(); ++i) {
    const at::Tensor gradient = gradient_of(i);
    if (gradient.defined()) loss = loss.add(model.parameters[i].second.mul(gradient).sum());
  }
  return loss;
}

double heap_megabytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd + runtime::large_block_bytes()) / 1048576;
}

double largest_difference(const at::Tensor& a, const at::Tensor& b) {
  if (a.sizes() != b.sizes()) return HUGE_VAL;
  return a.numel() == 0 ? 0 : a.detach().to(at::kDouble).sub(b.detach().to(at::kDouble)).abs().max().item<double>();
}

Config config_with(int stage, const std::string& more) {
  Config config = Config::parse("{" + more + "}");
  if (stage == 3) config.set("zero_optimization.stage3_param_persistence_threshold", "0");
  if (world_size() > 1 && !config.has("communication")) config.set("communication.type", transport());
  return config.set("train_micro_batch_size_per_gpu", "1").set("zero_optimization.stage", std::to_string(stage));
}

std::string safetensors_bytes(const std::map<std::string, at::Tensor>& fp32_tensors) {
  nlohmann::json header{{"__metadata__", {{"format", "pt"}}}};
  std::string data;
  for (const auto& [name, tensor] : fp32_tensors) {
    header[name] = {{"dtype", "F32"},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {data.size(), data.size() + tensor.nbytes()}}};
    data.append(static_cast<const char*>(tensor.contiguous().const_data_ptr()), tensor.nbytes());
  }
  const std::string text = header.dump();
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text + data;
}

}  // namespace drawbar::test
