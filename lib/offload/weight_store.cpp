#include "base/access.hpp"
#include "config/reader.hpp"
#include "drawbar/memory.hpp"
#include "offload/nvme.hpp"

namespace drawbar {

struct WeightStore::State {
  std::shared_ptr<offload::Nvme> disk;
};

// The rest of the config may still be incomplete.
std::optional<WeightStore> WeightStore::open(const Config& config) {
  config::Reader reader(Access::document_of(config));
  const std::optional<config::NvmePath> path = config::read_nvme_path(reader, "param");
  config::Diagnostics{.errors = reader.diagnostics().errors, .warnings = {}, .notes = {}}.report();
  if (!path) return std::nullopt;
  return WeightStore(std::make_shared<State>(std::make_shared<offload::Nvme>(*path)));
}

std::function<at::Tensor()> WeightStore::put(const at::Tensor& values) const {
  const at::Tensor stored = state_->disk->zeros(values.numel(), values.scalar_type());
  tensor::copy_values(stored, values.detach().reshape(-1));
  return [stored, shape = values.sizes().vec()] { return tensor::in_memory(stored).view(shape); };
}

}  // namespace drawbar
