#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/zeros.h>

#include "conformance/check.hpp"
#include "layer/runner.hpp"

namespace drawbar::conformance {
namespace {

using Tensors = std::vector<at::Tensor>;

void reseed(uint64_t seed) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(seed);
}

bool is_float(const at::Tensor& tensor) { return tensor.defined() && tensor.is_floating_point(); }

bool are_equal(const Tensors& a, const Tensors& b) {
  return std::ranges::equal(
      a, b, [](const at::Tensor& x, const at::Tensor& y) { return x.defined() ? x.equal(y) : !y.defined(); });
}

// Runs one operation on the plugin's own sample inputs, always with the same random numbers.
class OperationFixture {
 public:
  OperationFixture(std::shared_ptr<nn::Runner> layer, std::string operation)
      : layer_(std::move(layer)), operation_(std::move(operation)) {
    reseed(1);
    sample_ = layer_->sample(operation_);
  }

  const std::string& name() const { return operation_; }

  // Returns a fresh copy of the sample inputs, with the floating-point ones multiplied by `factor`.
  Tensors inputs(double factor = 1) const {
    Tensors copies = sample_;
    for (at::Tensor& input : copies) {
      if (input.defined()) input = is_float(input) ? input.mul(factor).requires_grad_() : input.clone();
    }
    return copies;
  }

  Tensors forward(const Tensors& inputs) const {
    reseed(2);
    return layer_->apply(operation_, inputs, true);
  }

  // Reduces all floating-point outputs to one scalar loss, with fixed random weights.
  static at::Tensor score(const Tensors& outputs) {
    const at::Generator generator = at::detail::createCPUGenerator(3);
    at::Tensor sum = at::zeros({}, at::kDouble);
    for (const at::Tensor& output : outputs) {
      if (is_float(output))
        sum = sum.add(output.mul(at::zeros(output.sizes(), at::kDouble).uniform_(-1, 1, generator)).sum());
    }
    return sum;
  }

  static Tensors gradients(const Tensors& inputs, const Tensors& outputs) {
    if (const at::Tensor sum = score(outputs); sum.requires_grad()) sum.backward();
    Tensors found(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (is_float(inputs[i]))
        found[i] = inputs[i].grad().defined() ? inputs[i].grad().to_dense() : at::zeros(inputs[i].sizes());
    }
    return found;
  }

 private:
  std::shared_ptr<nn::Runner> layer_;
  std::string operation_;
  Tensors sample_;
};

void for_each_operation(const host::Choice& choice, void (*check)(const OperationFixture&)) {
  const auto layer = std::make_shared<nn::Runner>(choice);
  for (const std::string& operation : layer->operation_names()) check(OperationFixture(layer, operation));
}

void check_finite(const OperationFixture& fixture) {
  const Tensors inputs = fixture.inputs();
  const Tensors outputs = fixture.forward(inputs);
  for (const Tensors& results : {outputs, OperationFixture::gradients(inputs, outputs)}) {
    for (const at::Tensor& result : results)
      expect(!is_float(result) || result.isfinite().all().item<bool>(), fixture.name() + " gives inf or NaN");
  }
  expect(are_equal(inputs, fixture.inputs()), fixture.name() + " changes an input");
}

void check_replay(const OperationFixture& fixture) {
  const Tensors inputs = fixture.inputs();
  const Tensors outputs = fixture.forward(inputs);
  const Tensors gradients = OperationFixture::gradients(inputs, outputs);
  const Tensors same_inputs = fixture.inputs();
  const Tensors same_outputs = fixture.forward(same_inputs);
  expect(are_equal(same_outputs, outputs), fixture.name() + " gives other outputs in a second run");
  fixture.forward(fixture.inputs(-0.5));
  expect(are_equal(OperationFixture::gradients(same_inputs, same_outputs), gradients),
         fixture.name() + " gives other gradients if another forward comes before the backward");
}

void check_gradients(const OperationFixture& fixture) {
  constexpr double nudge = 0x1p-9;
  constexpr int64_t most_elements = 256;
  const Tensors inputs = fixture.inputs();
  const Tensors gradients = OperationFixture::gradients(inputs, fixture.forward(inputs));
  const auto score_at = [&](size_t input, int64_t element, double change) {
    const Tensors moved = fixture.inputs();
    moved[input].detach().view(-1)[element].add_(change);
    return OperationFixture::score(fixture.forward(moved)).item<double>();
  };
  for (size_t input = 0; input < inputs.size(); ++input) {
    const int64_t count = is_float(inputs[input]) ? inputs[input].numel() : 0;
    for (int64_t element = 0; element < count; element += 1 + (count / most_elements)) {
      const auto claimed = gradients[input].view(-1)[element].item<double>();
      const double here = score_at(input, element, 0);
      // At a kink or a jump, only one side need agree.
      const double right = (score_at(input, element, nudge) - here) / nudge;
      const double left = (here - score_at(input, element, -nudge)) / nudge;
      expect(std::min(std::abs(claimed - left), std::abs(claimed - right)) <= 0.002 + (0.01 * std::abs(claimed)),
             fixture.name() + " gives element " + std::to_string(element) + " of input " + std::to_string(input) +
                 " the gradient " + show_number(claimed) + ", but its slope is " + show_number(right));
    }
  }
}

}  // namespace

std::vector<Check> layer_checks(const Subject& subject) {
  const auto on = [&](void (*check)(const OperationFixture&)) {
    return [=] {
      for_each_operation(subject.choice(), check);
      return "";
    };
  };
  return {
      {"operations",
       "each runs on its own sample, stays finite and leaves its inputs alone",
       "write only to tensors from make, and fill all of each",
       on(check_finite),
       {1},
       true},
      options_check(subject, [](const host::Choice& choice) { for_each_operation(choice, check_finite); }),
      {"replay", "a second run gives the same bits, whatever comes between forward and backward",
       "hand backward all that it needs through keep, and take random numbers from the host", on(check_replay)},
      {"gradients", "backward agrees with finite differences", "compare the derivative with the forward's formula",
       on(check_gradients)},
  };
}

}  // namespace drawbar::conformance
