#include "layer/runner.hpp"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/span.hpp"
#include "config/settings.hpp"
#include "drawbar/util/log.hpp"
#include "drawbar/world.hpp"

namespace drawbar {
namespace nn {

namespace {

std::vector<at::Tensor> moved_to(at::Device device, std::vector<at::Tensor> tensors) {
  for (at::Tensor& tensor : tensors) {
    if (tensor.defined()) tensor = tensor.to(device);
  }
  return tensors;
}

// Returns a gradient for each input, which is undefined if that needs none.
std::vector<at::Tensor> gradients_by_formula(const Formula& formula, const InputMetas& metas,
                                             std::vector<at::Tensor> inputs, const std::vector<at::Tensor>& given) {
  const bool creates_graph = at::GradMode::is_enabled();
  const at::AutoGradMode records(true);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::vector<at::Tensor> wanted;
  for (size_t i = 0; i < metas.size(); ++i) {
    if (!metas[i]) continue;
    // With an alias, autograd stops here even if one input depends on another, and runs no hook of the input.
    inputs[i] = inputs[i].defined()
                    ? inputs[i].alias()
                    : at::zeros(metas[i]->shape, metas[i]->options).requires_grad_(metas[i]->needs_gradient);
    if (metas[i]->needs_gradient) wanted.push_back(inputs[i]);
  }
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> output_gradients;
  for (size_t i = 0; const at::Tensor& output : formula(inputs)) {
    const at::Tensor& gradient = given[i++];
    if (!output.requires_grad()) continue;
    outputs.push_back(output);
    output_gradients.push_back(gradient);
  }
  const auto found = torch::autograd::grad(outputs, wanted, output_gradients, creates_graph, creates_graph, true);
  std::vector<at::Tensor> gradients;
  for (size_t next = 0; const auto& meta : metas)
    gradients.push_back(meta && meta->needs_gradient ? found[next++] : at::Tensor());
  return gradients;
}

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  return (tensor.key_set() & at::kTensorSubclassLike).empty() && !tensor.is_nested() &&
         tensor.layout() == at::kStrided && !tensor.is_neg() && !tensor._is_zerotensor() &&
         !tensor._fw_grad(0).defined();
}

// Autograd takes no undefined tensors, so it is given only the inputs that are present.
struct Runner::Function : torch::autograd::Function<Function> {
  using Context = torch::autograd::AutogradContext;

  struct Request : torch::CustomClassHolder {
    std::shared_ptr<const Runner> runner;
    const drawbar_operation* operation = nullptr;
    bool is_training = true;
    InputMetas inputs;
    Formula formula;
    std::vector<size_t> places_in_kept;  // each input's index among the saved tensors, or past their end
  };

  // `request` comes last, so that the gradients are numbered as the inputs are.
  static std::vector<at::Tensor> forward(Context* context, at::TensorList present,
                                         const c10::intrusive_ptr<Request>& request) {
    const base::Span span(request->operation->name);
    std::vector<at::Tensor> inputs;
    for (size_t next = 0; const auto& meta : request->inputs) inputs.push_back(meta ? present[next++] : at::Tensor());
    Frame frame(request->runner->group(), request->is_training);
    frame.set_inputs(inputs);
    request->runner->run(request->operation->forward, frame);
    if (frame.given().empty() || !std::ranges::all_of(frame.given(), &at::Tensor::defined))
      request->runner->instance_.fail(DRAWBAR_FAILURE, "a forward must give its outputs from 0 on, without a gap");
    for (const at::Tensor& input : request->formula ? inputs : std::vector<at::Tensor>()) {
      const auto place =
          std::ranges::find_if(frame.kept(), [&](const at::Tensor& kept) { return kept.is_same(input); });
      request->places_in_kept.push_back(static_cast<size_t>(place - frame.kept().begin()));
    }
    context->save_for_backward(frame.kept());
    context->saved_data["request"] = c10::IValue::make_capsule(request);
    return frame.given();
  }

  static std::vector<at::Tensor> backward(Context* context, std::vector<at::Tensor> gradients) {
    const auto request = c10::static_intrusive_pointer_cast<Request>(context->saved_data["request"].toCapsule());
    const base::Span span(request->operation->name, " backward");
    for (at::Tensor& gradient : gradients) {
      if (gradient.defined() && !gradient.is_floating_point()) gradient.reset();
    }
    const std::vector<at::Tensor> given = input_gradients(*request, context->get_saved_variables(), gradients);
    std::vector<at::Tensor> results;
    for (size_t i = 0; i < request->inputs.size(); ++i) {
      if (request->inputs[i]) results.push_back(i < given.size() ? given[i] : at::Tensor());
    }
    results.emplace_back();
    return results;
  }

  static std::vector<at::Tensor> input_gradients(const Request& request, const std::vector<at::Tensor>& kept,
                                                 const std::vector<at::Tensor>& gradients) {
    const auto is_special = [](const at::Tensor& gradient) { return gradient.defined() && !is_plain(gradient); };
    if (request.formula && (at::GradMode::is_enabled() || std::ranges::any_of(gradients, is_special))) {
      std::vector<at::Tensor> inputs;
      inputs.reserve(request.inputs.size());
      for (const size_t place : request.places_in_kept)
        inputs.push_back(place < kept.size() ? kept[place] : at::Tensor());
      return gradients_by_formula(request.formula, request.inputs, std::move(inputs), gradients);
    }
    if (at::GradMode::is_enabled()) throw Error("a layer plugin has no second derivative; leave create_graph off");
    Frame frame(request.runner->group(), request.is_training);
    frame.set_backward_inputs(request.inputs, kept, gradients);
    request.runner->run(request.operation->backward, frame);
    return frame.given();
  }
};

Runner::Runner(host::Choice choice)
    : instance_(std::move(choice)),
      operations_(host::read_list(instance_.plugin().table<drawbar_layer>().operations)) {}

std::vector<std::string> Runner::operation_names() const {
  std::vector<std::string> names(operations_.size());
  std::ranges::transform(operations_, names.begin(), &drawbar_operation::name);
  return names;
}

void Runner::spread_over(std::vector<int> members, ModelParallel layout) {
  if (std::ranges::adjacent_find(members, std::greater_equal()) != members.end() ||
      !std::ranges::binary_search(members, rank()) || members.front() < 0 || members.back() >= world_size())
    throw Error("a layer's group must be ascending ranks of this run, the caller among them");
  members_ = std::move(members);
  layout_ = std::move(layout);
}

void Runner::connect(const tensor::Communicator& world, const ModelParallel& layout) {
  if (members_.empty()) return;
  if (members_.size() > 1 && layout != layout_) {
    throw InputError("the layer " + choice().plugin.name() +
                     " was made for another model-parallel layout than the engine; " +
                     "give both the same ModelParallel");
  }
  group_ = world.split(members_);
}

std::vector<at::Tensor> Runner::apply(const std::string& operation, const std::vector<at::Tensor>& inputs,
                                      bool is_training, Formula formula) const {
  const auto on_gpu =
      std::ranges::find_if(inputs, [](const at::Tensor& input) { return input.defined() && input.is_cuda(); });
  if (on_gpu != inputs.end() && !instance_.plugin().can(DRAWBAR_TAKES_CUDA)) {
    util::note("the layer " + instance_.plugin().name() +
               " runs on the CPU only, so its tensors are copied in each call");
    return moved_to(on_gpu->device(), apply(operation, moved_to(at::kCPU, inputs), is_training, std::move(formula)));
  }
  const auto request = c10::make_intrusive<Function::Request>();
  request->runner = shared_from_this();
  request->operation = &find(operation);
  request->is_training = is_training;
  request->formula = std::move(formula);
  std::vector<at::Tensor> present;
  for (const at::Tensor& input : inputs) {
    request->inputs.emplace_back();
    if (!input.defined()) continue;
    request->inputs.back() = {input.sizes().vec(), input.options(), input.requires_grad()};
    // Making the input contiguous here, under autograd, keeps it connected to the graph, which the formula needs.
    present.push_back(request->formula ? input.contiguous() : input);
  }
  return Function::apply(at::TensorList(present), request);
}

std::vector<at::Tensor> Runner::sample(const std::string& operation) const {
  Frame frame(nullptr, true);
  run(find(operation).sample, frame);
  return frame.given();
}

const drawbar_operation& Runner::find(const std::string& operation) const {
  const auto found = std::ranges::find(operations_, operation, &drawbar_operation::name);
  if (found != operations_.end()) return *found;
  instance_.fail(DRAWBAR_FAILURE,
                 "it has no operation " + util::quote(operation) + "; it has " + util::listed(operation_names()));
}

const tensor::Communicator* Runner::group() const {
  if (members_.size() <= 1) return nullptr;
  if (group_) return &*group_;
  instance_.fail(DRAWBAR_FAILURE, "it is spread over ranks, so make an Engine from its model before the first forward");
}

void Runner::run(decltype(drawbar_operation::forward) function, Frame& frame) const {
  frame.check(instance_, function(instance_.get(), &frame.call()));
}

}  // namespace nn

Layer::Layer(const Config& config, const std::string& plugin, const std::string& params)
    : runner_(std::make_shared<nn::Runner>(config::resolve_layer(config, plugin, params))) {}

void Layer::spread_over(std::vector<int> members, const ModelParallel& layout) const {
  runner_->spread_over(std::move(members), layout);
}

std::vector<at::Tensor> Layer::apply(const std::string& operation, const std::vector<at::Tensor>& inputs,
                                     bool is_training) const {
  return runner_->apply(operation, inputs, is_training);
}

}  // namespace drawbar
