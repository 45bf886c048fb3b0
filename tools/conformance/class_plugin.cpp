#include "conformance/class_plugin.hpp"

#include <drawbar/abi/optimizer.h>

#include <deque>
#include <drawbar/sdk/plugin.hpp>

#include "config/choice.hpp"
#include "drawbar/error.hpp"
#include "drawbar/packages.hpp"

namespace drawbar::conformance {
namespace {

// `create` is not told which plugin it belongs to, so the class comes with the host's table.
struct HostOfClass : drawbar_host {
  host::Plugin described;
};

template <class Work>
drawbar_status status_of(const Work& work) {
  return sdk::guarded([&] {
    try {
      work();
    } catch (const InputError& refusal) {
      throw sdk::Error(refusal.what(), DRAWBAR_BAD_INPUT);
    }
  });
}

class ClassInstance {
 public:
  // The real tensors come only with the first step, so a small matrix shows whether the class takes its options.
  explicit ClassInstance(const drawbar_setup& setup)
      : described_(static_cast<const HostOfClass*>(setup.host)->described), first_params_(params_of(setup.options)) {
    std::array<float, 4> weight{1, 2, 3, 4};
    start({{"layers.0.weight", {2, 2}, weight, {}}});
  }

  void update(const drawbar_step& step, std::span<const drawbar_slice* const> slices) {
    std::vector<TrialTensor> tensors;
    for (const drawbar_slice* slice : slices) {
      const drawbar_parameter& parameter = *slice->parameter;
      const auto count = static_cast<size_t>(slice->count);
      tensors.push_back({parameter.name,
                         {parameter.shape, parameter.shape + parameter.dimensions},
                         {slice->master, count},
                         {static_cast<const float*>(slice->gradient.data), count}});
    }
    if (tensors.empty()) return;
    if (!trial_) trial_ = start(tensors);
    trial_->step(tensors, params_of(step.options));
  }

 private:
  ClassTrial start(const std::vector<TrialTensor>& tensors) const {
    return packages().start_trial(described_.file(), tensors, first_params_, std::nullopt);
  }

  std::string params_of(const drawbar_value* const* values) const {
    host::Options options;
    for (const drawbar_value& value : host::read_list(values))
      options.push_back(
          {value.name, value.is_set != 0, value.number, value.text, {value.numbers, value.numbers + value.count}});
    return config::to_json({described_, options, nullptr, ""}).at("params").dump();
  }

  host::Plugin described_;
  std::string first_params_;
  std::optional<ClassTrial> trial_;
};

constexpr drawbar_optimizer functions = [] {
  auto table = sdk::sized<drawbar_optimizer>();
  table.state_schema = "class/1";
  table.describe_needs = [](void* /*instance*/, const drawbar_parameter* /*parameter*/, drawbar_needs* needs) {
    needs->whole = 1;
  };
  table.update_slices = [](void* instance, const drawbar_step* step, const drawbar_slice* const* slices,
                           int64_t count) {
    return status_of([&] { static_cast<ClassInstance*>(instance)->update(*step, {slices, slices + count}); });
  };
  return table;
}();

}  // namespace

host::Choice with_class_functions(host::Choice described) {
  static std::deque<HostOfClass> hosts;  // a host's table must last as long as the process
  described.services = &hosts.emplace_back(*described.services, described.plugin);
  drawbar_plugin descriptor = described.plugin.descriptor();
  descriptor.functions = &functions;
  descriptor.create = [](const drawbar_setup* setup, void** instance) {
    return status_of([&] { *instance = new ClassInstance(*setup); });
  };
  descriptor.destroy = [](void* instance) { delete static_cast<ClassInstance*>(instance); };
  described.plugin = {descriptor, described.plugin.file()};
  return described;
}

}  // namespace drawbar::conformance
