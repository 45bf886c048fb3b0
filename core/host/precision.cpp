#include "host/precision.hpp"

#include <cmath>

namespace drawbar::host {

drawbar_types Precision::types(drawbar_device device) const {
  drawbar_types types{sizeof(drawbar_types), 0, 0, 0, 0};
  instance_.check(table_.choose_types(instance_.get(), device, &types));
  for (const drawbar_type type : {types.weight, types.compute, types.accumulation, types.reduction}) {
    if (type_name(type).empty()) instance_.fail(DRAWBAR_FAILURE, "each of its four types must be fp32, bf16 or fp16");
  }
  if (types.compute != types.weight && types.compute != DRAWBAR_FP32) {
    instance_.fail(DRAWBAR_FAILURE, "its compute type must be the weight type or fp32");
  }
  return types;
}

drawbar_types Precision::types_for(drawbar_type weight, drawbar_device device) const {
  if (const drawbar_types own = types(device); own.weight == weight) return own;
  const auto type_of = [&](const char* name) {
    const Option* option = find_option(choice().options, name);
    return option != nullptr && option->is_set && option->text == "fp32" ? drawbar_type{DRAWBAR_FP32} : weight;
  };
  return {sizeof(drawbar_types), weight, weight, type_of("accumulation"), type_of("reduction")};
}

double Precision::loss_scale() const {
  const double scale = table_.loss_scale(instance_.get());
  if (!std::isfinite(scale) || scale <= 0)
    instance_.fail(DRAWBAR_FAILURE, "its loss scale must be positive and finite");
  return scale;
}

bool Precision::should_skip(bool overflow) {
  int32_t skip = 0;
  instance_.check(table_.judge_step(instance_.get(), overflow ? 1 : 0, &skip));
  return skip != 0;
}

std::vector<double> Precision::save() const {
  std::vector<double> state(static_cast<size_t>(table_.state_count));
  table_.save(instance_.get(), state.data());
  if (!std::ranges::all_of(state, [](double number) { return std::isfinite(number); }))
    instance_.fail(DRAWBAR_FAILURE, "its state must be finite");
  return state;
}

void Precision::load(std::span<const double> state) {
  std::vector<double> whole = save();
  if (state.size() > whole.size())
    instance_.fail(DRAWBAR_BAD_INPUT, "the saved state is of a later version of this plugin; use that one");
  std::ranges::copy(state, whole.begin());
  instance_.check(table_.load(instance_.get(), whole.data()));
}

std::string type_name(drawbar_type type) {
  switch (type) {
    case DRAWBAR_FP32: return "fp32";
    case DRAWBAR_BF16: return "bf16";
    case DRAWBAR_FP16: return "fp16";
    default: return "";
  }
}

}  // namespace drawbar::host
