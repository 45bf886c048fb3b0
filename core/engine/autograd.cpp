#include "engine/autograd.hpp"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/variable.h>

#include "drawbar/error.hpp"

namespace drawbar::engine {
namespace {

namespace autograd = torch::autograd;
using autograd::Edge;
using autograd::Node;

class AfterNodeHook final : public autograd::FunctionPostHook {
 public:
  explicit AfterNodeHook(std::function<void()> work) : work_(std::move(work)) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    call_from_torch(work_);
    return outputs;
  }

 private:
  std::function<void()> work_;
};

class NodeHook final : public autograd::FunctionPreHook {
 public:
  explicit NodeHook(Graph::Hook hook) : hook_(std::move(hook)) {}

  autograd::variable_list operator()(const autograd::variable_list& given) override {
    autograd::variable_list gradients = given;
    call_from_torch([&] { hook_(gradients); });
    return gradients;
  }

 private:
  Graph::Hook hook_;
};

std::function<void(const std::exception_ptr&)>& error_translator() {
  static std::function<void(const std::exception_ptr&)> translator;
  return translator;
}

// A nested backward ends within a node of the outer one, so a hook on that node passes the work on.
void pass_outwards(const std::shared_ptr<std::function<void()>>& work) {
  at_end_of_backward([work] {
    const auto outer = autograd::get_current_node();
    if (!outer) return (*work)();
    outer->add_post_hook(std::make_unique<AfterNodeHook>([once = work]() mutable {
      if (once) pass_outwards(std::exchange(once, nullptr));
    }));
  });
}

}  // namespace

GradientHooks::GradientHooks(const Parameters& parameters, Callback before, Callback after)
    : parameters_(&parameters),
      before_(std::make_shared<Callback>(std::move(before))),
      after_(std::make_shared<Callback>(std::move(after))),
      accumulators_(parameters.size()) {
  renew();
}

// The hooks are on the accumulator, as DDP's are, since the tensor's own slot for one belongs to the program.
void GradientHooks::renew() {
  for (size_t index = 0; index < accumulators_.size(); ++index) {
    const at::Tensor& tensor = (*parameters_)[index].tensor();
    const bool was_trained = tensor.requires_grad();
    auto accumulator = autograd::impl::grad_accumulator(tensor.set_requires_grad(true));
    tensor.set_requires_grad(was_trained);
    if (accumulator.get() == accumulators_[index].first) continue;
    const auto call = [index](const std::weak_ptr<Callback>& callback) {
      return [index, callback](auto&&... /*gradients*/) {
        if (const std::shared_ptr<Callback> alive = callback.lock()) (*alive)(index);
      };
    };
    Graph::add_hook(*accumulator, call(before_));
    accumulator->add_post_hook(std::make_unique<AfterNodeHook>(call(after_)));
    accumulators_[index] = {accumulator.get(), std::make_shared<decltype(accumulator)>(accumulator)};
  }
}

void set_error_translator(std::function<void(const std::exception_ptr&)> translator) {
  error_translator() = std::move(translator);
}

void call_from_torch(c10::function_ref<void()> work) {
  try {
    work();
  } catch (const Error&) {
    if (error_translator()) error_translator()(std::current_exception());
    throw;
  }
}

uint64_t next_sequence_number() { return at::sequence_number::get_and_increment(); }

bool has_node_after(const at::Tensor& tensor, uint64_t sequence_number) {
  return tensor.defined() && tensor.grad_fn() && tensor.grad_fn()->sequence_nr() > sequence_number;
}

void at_end_of_backward(std::function<void()> work) {
  autograd::Engine::get_default_engine().queue_callback([work = std::move(work)] { call_from_torch(work); });
}

std::weak_ptr<void> at_end_of_outermost_backward(std::function<void()> work) {
  const auto shared = std::make_shared<std::function<void()>>(std::move(work));
  pass_outwards(shared);
  return shared;
}

bool is_autograd_running() { return autograd::get_current_graph_task_id() != -1; }

bool has_program_hooks(const at::Tensor& parameter) {
  return parameter.requires_grad() &&
         (!autograd::impl::hooks(parameter).empty() || autograd::impl::post_acc_grad_hooks(parameter) != nullptr);
}

Graph::Graph(const std::vector<at::Tensor>& roots, const std::function<bool(Edge&)>& follows) {
  std::unordered_set<const Node*> seen{nullptr};
  const auto visit = [&](Node* node) {
    if (seen.insert(node).second) nodes_.push_back(node);
  };
  for (const at::Tensor& root : roots) visit(root.grad_fn().get());
  for (size_t next = 0; next < nodes_.size(); ++next) {  // NOLINT(modernize-loop-convert): the list grows
    for (Edge& edge : nodes_[next]->next_edges()) {
      if (edge.is_valid() && (!follows || follows(edge))) visit(edge.function.get());
    }
  }
  std::ranges::sort(nodes_, {}, &Node::sequence_nr);
}

void Graph::add_hook(Node& node, Hook hook) { node.add_pre_hook(std::make_unique<NodeHook>(std::move(hook))); }

void Graph::hook_last_node_between(uint64_t began, uint64_t ended, const Hook& hook) const {
  const auto after = std::ranges::lower_bound(nodes_, ended, {}, &Node::sequence_nr);
  if (after != nodes_.begin() && after[-1]->sequence_nr() > began) add_hook(*after[-1], hook);
}

std::shared_ptr<void> Graph::scale_leaves(double factor, const std::function<bool(const at::Tensor&)>& selects) const {
  std::vector<std::pair<Node*, const void*>> hooks;
  for (Node* node : nodes_) {
    const auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(node);
    if (leaf == nullptr || !selects(leaf->variable)) continue;
    add_hook(*node, [factor](std::vector<at::Tensor>& gradients) {
      if (gradients[0].defined()) gradients[0] = gradients[0].mul(factor);
    });
    hooks.emplace_back(node, node->pre_hooks().back().get());
  }
  // An accumulator can outlive many graphs, so its hook must be taken off again.
  return {nullptr, [hooks](void* /*nothing*/) {
            for (const auto& hooked : hooks)
              std::erase_if(hooked.first->pre_hooks(), [&](const auto& hook) { return hook.get() == hooked.second; });
          }};
}

}  // namespace drawbar::engine
