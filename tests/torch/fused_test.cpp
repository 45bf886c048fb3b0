#include "drawbar/nn/fused.hpp"

#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include "drawbar/error.hpp"
#include "layer/chunked_head.hpp"
#include "support/instruction_sets.hpp"

namespace drawbar::test::fused_test {
namespace {

using Tensors = std::vector<at::Tensor>;
using Function = std::function<at::Tensor(const Tensors&)>;

Config no_config() { return Config::parse("{}"); }

// Runs forward and backward. Returns the result, and then the gradient of each input.
Tensors run(const Function& function, Tensors inputs, at::ScalarType type) {
  for (at::Tensor& input : inputs) input = input.to(type, false, true).requires_grad_();
  Tensors results{function(inputs)};
  torch::manual_seed(7);
  results[0].backward(at::randn(results[0].sizes()).to(at::kBFloat16).to(results[0].dtype()));
  for (const at::Tensor& input : inputs) results.push_back(input.grad());
  return results;
}

// Compares with the reference in double precision. bf16 rounds to 4e-3, and does so a few times on the way.
void compare(const Function& fused, const Function& reference, const std::vector<std::vector<int64_t>>& shapes,
             double spread = 1, bool with_bf16 = true) {
  INFO("the first input is ", c10::str(at::IntArrayRef(shapes[0])));
  Tensors inputs;
  for (const std::vector<int64_t>& shape : shapes) inputs.push_back(at::randn(shape).mul(spread).to(at::kBFloat16));
  const Tensors expected = run(reference, inputs, at::kDouble);
  for (const auto& [type, tolerance] : {std::pair(at::kFloat, 1e-5), std::pair(at::kBFloat16, 2e-2)}) {
    if (type == at::kBFloat16 && !with_bf16) continue;
    const Tensors found = run(fused, inputs, type);
    for (size_t i = 0; i < found.size(); ++i) {
      INFO("result ", i, " in ", std::string(c10::toString(type)));
      REQUIRE(found[i].sizes() == expected[i].sizes());
      CHECK(found[i].sub(expected[i]).abs().max().item<double>() <=
            tolerance * (expected[i].abs().max().item<double>() + 1e-3));
    }
  }
}

TEST_CASE("the fused linear and project match LibTorch") {
  for_each_instruction_set([] {
    const nn::FusedOperations fused(no_config());
    const auto linear = [](const Tensors& t) { return at::linear(t[0], t[1], t[2]); };
    for (const auto& [rows, in, out] : {std::array<int64_t, 3>{1, 1, 1}, {1, 70, 1}, {3, 1, 17}, {37, 65, 33}}) {
      compare([&](const Tensors& t) { return fused.linear(t[0], t[1], t[2]); }, linear,
              {{2, rows, in}, {out, in}, {out}});
      compare([&](const Tensors& t) { return fused.project(t[0], t[1]); },
              [](const Tensors& t) { return t[0].matmul(t[1]); }, {{rows, in}, {in, out}});
    }
    compare([&](const Tensors& t) { return fused.linear(t[0], t[1], t[2]); }, linear, {{5}, {3, 5}, {3}});
  });
}

TEST_CASE("fused linear layers that are large enough to use the host's matmul match LibTorch") {
  const nn::FusedOperations fused(no_config());
  compare([&](const Tensors& t) { return fused.linear(t[0], t[1], t[2]); },
          [](const Tensors& t) { return at::linear(t[0], t[1], t[2]); }, {{421, 399}, {411, 399}, {411}});
  const at::Tensor targets = at::randint(1100, {600}, at::kLong);
  compare([&](const Tensors& t) { return fused.cross_entropy(t[0], t[1], targets); },
          [&](const Tensors& t) { return at::cross_entropy_loss(at::linear(t[0], t[1]), targets); },
          {{600, 231}, {1100, 231}}, 0.3);
}

TEST_CASE("the input of a frozen linear layer is not kept for backward") {
  const nn::FusedOperations fused(no_config());
  for (const bool is_frozen : {false, true}) {
    const at::Tensor leaf = at::randn({4, 3}).requires_grad_();
    const at::Tensor weight = at::randn({5, 3}).requires_grad_(!is_frozen);
    const at::Tensor x = leaf.mul(2);
    const at::Tensor y = fused.linear(x, weight).add(fused.project(x, weight.t()));
    CHECK((x.use_count() == 1) == is_frozen);
    y.sum().backward();
    CHECK(leaf.grad().allclose(weight.sum(0).mul(4), 1e-5, 1e-5));
    if (!is_frozen) CHECK(weight.grad().allclose(x.sum(0).mul(2), 1e-5, 1e-5));
  }
}

TEST_CASE("both forms of the fused GELU match LibTorch, also for large inputs") {
  for_each_instruction_set([] {
    for (const std::string form : {"tanh", "none"}) {
      const nn::FusedOperations fused(no_config(), {.approximate = form});
      for (const double spread : {1., 30.}) {
        compare([&](const Tensors& t) { return fused.gelu(t[0], t[1]); },
                [&](const Tensors& t) { return at::gelu(t[0] + t[1], form); }, {{2, 35, 37}, {37}}, spread);
      }
      compare([&](const Tensors& t) { return fused.gelu(t[0]); },
              [&](const Tensors& t) { return at::gelu(t[0], form); }, {{3}});
    }
  });
}

TEST_CASE("LayerNorm matches LibTorch, with a residual and without") {
  for_each_instruction_set([] {
    const nn::FusedOperations fused(no_config(), {.eps = 0.25});
    for (const int64_t width : {1, 16, 45}) {
      compare([&](const Tensors& t) { return fused.layer_norm(t[0], {}, {}); },
              [&](const Tensors& t) { return at::layer_norm(t[0], {width}, {}, {}, 0.25); }, {{3, width}});
      compare(
          [&](const Tensors& t) {
            const auto [normal, sum] = fused.add_and_normalize(t[0], t[1], t[2], t[3]);
            return at::cat({normal, sum});
          },
          [&](const Tensors& t) {
            return at::cat({at::layer_norm(t[0] + t[1], {width}, t[2], t[3], 0.25), t[0] + t[1]});
          },
          {{2, 35, width}, {2, 35, width}, {width}, {width}});
    }
    const at::Tensor offset = at::randn({4, 45}) + 1000;
    CHECK(fused.layer_norm(offset, {}, {})
              .to(at::kDouble)
              .allclose(at::layer_norm(offset.to(at::kDouble), {45}, {}, {}, 0.25), 0, 1e-3));
  });
}

TEST_CASE("causal attention matches its formula, with one block of queries and with several") {
  for_each_instruction_set([] {
    const nn::FusedOperations fused(no_config());
    for (const auto& [time, heads, width] :
         {std::array<int64_t, 3>{1, 1, 1}, {1, 2, 8}, {7, 3, 5}, {128, 2, 16}, {129, 2, 9}, {278, 1, 4}}) {
      const auto formula = [&](const Tensors& t) {
        const Tensors qkv = t[0].unflatten(2, {3, heads, width}).permute({2, 0, 3, 1, 4}).unbind();
        const at::Tensor scores =
            qkv[0].matmul(qkv[1].mT()) / std::sqrt(width) + at::full({time, time}, -HUGE_VAL).triu(1);
        return scores.softmax(-1).matmul(qkv[2]).transpose(1, 2).flatten(2);
      };
      compare([&](const Tensors& t) { return fused.causal_attention(t[0], heads); }, formula,
              {{2, time, 3 * heads * width}});
    }
  });
}

// Each sample has left padding, a sliding window and packed rows, of seeded sizes. The first is not causal.
at::Tensor random_mask(int64_t samples, int64_t time) {
  const auto sizes = [&] { return at::randint(time, {samples, 1, 1}, at::kLong); };
  const at::Tensor keys = at::arange(time);
  const at::Tensor queries = keys.unsqueeze(1);
  const at::Tensor row_length = sizes().add(1);
  const at::Tensor is_same_row = keys.div(row_length, "floor").eq(queries.div(row_length, "floor"));
  const at::Tensor mask = keys.le(queries) & is_same_row & keys.ge(sizes()) & keys.ge(queries - sizes());
  mask[0] = keys.le(time * 2 / 3);
  return mask;
}

TEST_CASE("attention with padding, packed rows and windows matches its formula") {
  const auto check = [](int64_t samples, int64_t time, bool uses_plugin) {
    const nn::FusedOperations fused(no_config(), {.uses_plugin = uses_plugin});
    const at::Tensor mask = random_mask(samples, time);
    const at::Tensor visible = nn::FusedOperations::visible_keys(mask);
    const auto formula = [&](const Tensors& t) {
      const at::Tensor powers =
          t[0].transpose(1, 2).matmul(t[1].permute({0, 2, 3, 1})).div(2).exp() * mask.unsqueeze(1);
      return powers.div(powers.sum(3, true).add(1e-100)).matmul(t[2].transpose(1, 2)).transpose(1, 2).flatten(2);
    };
    compare([&](const Tensors& t) { return fused.rotary_attention(t[0], t[1], t[2], {}, {}, visible); }, formula,
            {{samples, time, 4, 4}, {samples, time, 1, 4}, {samples, time, 1, 4}}, 0.7, uses_plugin);
  };
  torch::manual_seed(3);
  for_each_instruction_set([&] {
    for (const int64_t time : {9, 128, 300}) check(6, time, true);
  });
  check(2, 600, true);  // at this length a block has two heads
  check(6, 9, false);
  CHECK_FALSE(nn::FusedOperations::visible_keys(at::arange(5).ne(2).view({1, 1, 5})).defined());
}

TEST_CASE("the fused head's statistics and the loss of precomputed logits match their formulas") {
  for_each_instruction_set([] {
    for (const auto& [rows, classes] : {std::array<int64_t, 2>{9, 21}, {600, 1100}}) {
      const nn::FusedOperations fused(no_config(), {.kept_logits = 400'000});
      const at::Tensor targets = at::randint(classes, {rows}, at::kLong);
      targets[0] = -100;
      const auto losses = [&](const at::Tensor& logits) {
        return (logits.logsumexp(1) - logits.gather(1, targets.clamp_min(0).unsqueeze(1)).squeeze(1)) * targets.ge(0);
      };
      const auto statistics = [&](const Tensors& t) {
        const auto found = fused.head_statistics(t[0], t[1], targets);
        return at::cat({found.losses, found.entropies, found.mean_logits});
      };
      const auto formula = [&](const Tensors& t) {
        const at::Tensor logits = t[0].mm(t[1].t());
        return at::cat({losses(logits), logits.logsumexp(1) - logits.softmax(1).mul(logits).sum(1), logits.mean(1)});
      };
      compare(statistics, formula, {{rows, 6}, {classes, 6}}, 0.7);
      compare([&](const Tensors& t) { return fused.logit_losses(t[0], targets); },
              [&](const Tensors& t) { return losses(t[0]); }, {{rows, classes}}, 3);
      // Whole numbers give exact ties, of which the first counts.
      const at::Tensor x = at::randint(-3, 3, {rows, 6}, at::kFloat);
      const at::Tensor table = at::randint(-3, 3, {classes, 6}, at::kFloat);
      CHECK(fused.head_statistics(x, table, targets).best_classes.equal(x.mm(table.t()).argmax(1)));
    }
  });
}

TEST_CASE("second derivatives through the fused layers match LibTorch's") {
  on_ranks(1, [] {
    const at::Tensor targets = at::randint(8, {2, 5}, at::kLong);
    const at::Tensor angles = at::randn({2, 1, 5, 4});
    const auto penalty = [&](bool uses_plugin) {
      return [&, fused = nn::FusedOperations(no_config(), {.uses_plugin = uses_plugin})](const Tensors& t) {
        // The weight serves twice, and the second time its input depends on it.
        const at::Tensor x = fused.project(fused.gelu(fused.linear(t[0], t[1]), t[2]), t[1], t[2]);
        const at::Tensor heads = fused.swiglu(fused.rms_norm(x, t[2]), x).unflatten(2, {2, 4});
        const at::Tensor keys = heads.narrow(2, 0, 1);
        const at::Tensor own = angles.to(x.dtype());
        const at::Tensor y = fused.layer_norm(fused.rotary_attention(heads, keys, keys, own[0], own[1]), t[2], t[2]);
        const at::Tensor loss = fused.cross_entropy(y, t[1], targets) + fused.logit_losses(y, targets).sum() +
                                fused.head_statistics(y, t[1], targets).entropies.sum();
        return torch::autograd::grad({loss}, {t[1]}, {}, true, true)[0];
      };
    };
    at::globalContext().setSDPUseFlash(false);  // flash attention has no second derivative
    torch::manual_seed(1);
    compare(penalty(true), penalty(false), {{2, 5, 8}, {8, 8}, {8}}, 0.7, false);
  });
}

TEST_CASE("the fused head matches LibTorch whether it saves all, some or none of its logits") {
  for_each_instruction_set([] {
    // 600 rows make chunks of 512 classes.
    for (const auto& [rows, classes, kept] :
         {std::array<int64_t, 3>{2, 1, 100}, {9, 21, 0}, {600, 1100, 0}, {600, 1100, 400'000}, {600, 1100, 660'000}}) {
      const nn::FusedOperations fused(no_config(), {.kept_logits = kept});
      const at::Tensor targets = at::randint(classes, {rows}, at::kLong);
      targets[0] = -100;
      targets[1] = classes - 1;
      compare([&](const Tensors& t) { return fused.cross_entropy(t[0], t[1], targets); },
              [&](const Tensors& t) { return at::cross_entropy_loss(at::linear(t[0], t[1]), targets); },
              {{rows, 6}, {classes, 6}}, 0.7);
    }
  });
}

TEST_CASE("RMSNorm and SwiGLU match their formulas") {
  for_each_instruction_set([] {
    const nn::FusedOperations fused(no_config(), {.eps = 0.01});
    const auto norm = [](const at::Tensor& x, const at::Tensor& weight) {
      return x.div(x.square().mean(-1, true).add(0.01).sqrt()).mul(weight);
    };
    compare([&](const Tensors& t) { return fused.rms_norm(t[0], t[1]); },
            [&](const Tensors& t) { return norm(t[0], t[1]); }, {{2, 35, 37}, {37}});
    const auto with_residual = [&](const Tensors& t) {
      const auto [normal, sum] = fused.add_and_rms_norm(t[0], t[1], t[2]);
      return normal.add(sum);
    };
    compare(with_residual, [&](const Tensors& t) { return norm(t[0] + t[1], t[2]) + t[0] + t[1]; },
            {{70, 5}, {70, 5}, {5}});
    for (const double spread : {1., 60.}) {
      compare([&](const Tensors& t) { return fused.swiglu(t[0], t[1]); },
              [](const Tensors& t) { return t[0] * t[0].sigmoid() * t[1]; }, {{2, 35, 37}, {2, 35, 37}}, spread);
    }
  });
}

TEST_CASE("rotary attention matches its formula, with and without the plugin") {
  for_each_instruction_set([] {
    for (const auto& [time, groups, angle_batch] :
         {std::array<int64_t, 3>{1, 6, 1}, {9, 2, 2}, {131, 1, 1}, {7, 3, 0}}) {
      const at::Tensor angles = at::randn({2, std::max<int64_t>(1, angle_batch), time, 34}).mul(0.7).to(at::kBFloat16);
      const auto reference = [&](const Tensors& t) {
        const auto head = [&](const at::Tensor& x, bool turns) {
          const at::Tensor other = at::cat({-x.narrow(3, 17, 17), x.narrow(3, 0, 17)}, 3);
          const at::Tensor turned =
              turns && angle_batch > 0 ? x * angles[0].unsqueeze(2) + other * angles[1].unsqueeze(2) : x;
          return turned.repeat_interleave(6 / x.size(2), 2).transpose(1, 2);
        };
        const at::Tensor scores = head(t[0], true).matmul(head(t[1], true).mT()).div(std::sqrt(34));
        const at::Tensor future = at::ones({time, time}, at::kBool).triu(1);
        return scores.masked_fill(future, -HUGE_VAL).softmax(3).matmul(head(t[2], false)).transpose(1, 2).flatten(2);
      };
      for (const bool uses_plugin : {true, false}) {
        // A lone token's query and key have a gradient of 0, against which LibTorch's rounding has no relative size.
        if (time == 1 && !uses_plugin) continue;
        const nn::FusedOperations fused(no_config(), {.uses_plugin = uses_plugin});
        const auto attention = [&](const Tensors& t) {
          const at::Tensor own = angles.to(t[0].dtype());
          return angle_batch > 0 ? fused.rotary_attention(t[0], t[1], t[2], own[0], own[1])
                                 : fused.rotary_attention(t[0], t[1], t[2]);
        };
        compare(attention, reference, {{2, time, 6, 34}, {2, time, groups, 34}, {2, time, groups, 34}}, 0.7,
                uses_plugin);
      }
    }
  });
}

TEST_CASE("the chunked head's gradient in bf16 is rounded once, however many chunks it sums") {
  // Each chunk has 64 rows, and with equal rows it adds the same term.
  const auto gradient_in = [](at::ScalarType type) {
    const at::Tensor x = noise({1, 8}, 1).to(at::kBFloat16).to(type).repeat({32000, 1});
    const at::Tensor table = at::zeros({4, 8}, type).requires_grad_();
    const at::Tensor losses = nn::chunked_cross_entropy(x, table, at::zeros({x.size(0)}, at::kLong), 0);
    return torch::autograd::grad({losses.sum()}, {table})[0].to(at::kDouble);
  };
  CHECK(gradient_in(at::kBFloat16).allclose(gradient_in(at::kDouble), 1.0 / 128));
}

TEST_CASE("the chunked head matches LibTorch, and is the fallback where the plugin cannot run") {
  const nn::FusedOperations fused(no_config(), {.kept_logits = 100});
  const at::Tensor targets = at::randint(21, {150}, at::kLong);
  targets[70] = -100;
  const Tensors inputs{at::randn({150, 6}, at::kDouble).requires_grad_(),
                       at::randn({21, 6}, at::kDouble).requires_grad_()};
  const at::Tensor chunked = fused.cross_entropy(inputs[0], inputs[1], targets);
  const at::Tensor whole = at::cross_entropy_loss(at::linear(inputs[0], inputs[1]), targets);
  CHECK(fused.row_losses(inputs[0], inputs[1], targets).grad_fn()->name() == has("ChunkedHead"));
  CHECK(chunked.allclose(whole, 1e-12));
  const Tensors expected = torch::autograd::grad({whole.mul(3)}, inputs);
  for (size_t i = 0; const at::Tensor& gradient : torch::autograd::grad({chunked.mul(3)}, inputs))
    CHECK(gradient.allclose(expected[i++], 1e-10, 1e-13));
}

TEST_CASE("the fused layers propagate NaN, and large scores do not overflow") {
  for_each_instruction_set([] {
    const nn::FusedOperations fused(no_config());
    const auto spoiled = [](const at::Tensor& values, int64_t place) {
      values.view(-1)[place] = NAN;
      return values;
    };
    const at::Tensor targets = at::zeros({2}, at::kLong);
    for (const at::Tensor& result :
         {fused.gelu(spoiled(at::ones({3}), 1)), fused.layer_norm(spoiled(at::ones({3}), 1), {}, {}),
          fused.causal_attention(spoiled(at::ones({1, 3, 3}), 7), 1),
          fused.cross_entropy(at::ones({2, 1}), spoiled(at::ones({40, 1}), 20), targets)})
      CHECK(result.isnan().any().item<bool>());
    CHECK(fused.causal_attention(at::full({1, 3, 3}, -100.F), 1).allclose(at::full({1, 3, 1}, -100.F)));
    CHECK(fused.cross_entropy(at::ones({2, 1}), at::full({40, 1}, -1000.F), targets).item<double>() ==
          near(std::log(40), 1e-5));
  });
}

TEST_CASE("fused modules are initialized as torch's, can be cloned, and fall back where the plugin cannot run") {
  on_ranks(1, [] {
    torch::manual_seed(1);
    torch::nn::Linear first(4, 6);
    torch::nn::Linear second(torch::nn::LinearOptions(6, 12).bias(false));
    torch::manual_seed(1);
    torch::nn::Sequential model;
    model->push_back(nn::FusedLinearGelu(torch::nn::LinearOptions(4, 6), no_config()));
    model->push_back(nn::FusedLayerNorm(6, no_config()));
    model->push_back(nn::FusedLinear(torch::nn::LinearOptions(6, 12).bias(false), no_config()));
    const at::Tensor x = at::randn({2, 5, 4});
    const at::Tensor expected = second(at::layer_norm(at::gelu(first(x)), {6}));
    CHECK(model->forward(x).allclose(expected, 1e-4, 1e-5));
    CHECK(model->forward(x.narrow(0, 0, 0)).sizes() == at::IntArrayRef{0, 5, 12});

    const auto copy = std::dynamic_pointer_cast<torch::nn::SequentialImpl>(model->clone());
    copy->to(at::kDouble);
    CHECK(model->parameters()[0].dtype() == at::kFloat);
    CHECK(copy->forward(x.to(at::kDouble)).to(at::kFloat).allclose(expected, 1e-4, 1e-5));

    nn::FusedCausalAttention attention(2, no_config(), 0.5);
    const at::Tensor dropped = attention(expected);
    attention->eval();
    CHECK(!attention(expected).allclose(dropped));
    CHECK(attention(expected).allclose(attention(expected.to(at::kDouble)).to(at::kFloat), 1e-4, 1e-5));

    nn::FusedCrossEntropy head(no_config());
    const at::Tensor targets = at::randint(6, {2, 5}, at::kLong);
    CHECK(head(x, first->weight, targets).item<double>() ==
          near(head(x.to(at::kDouble), first->weight.to(at::kDouble), targets).item<double>(), 1e-5));
    CHECK(message_of<InputError>([&] { head(x, first->weight, at::full_like(targets, 6)); }) ==
          has("the target 6 is none of the 6 classes"));
    CHECK(message_of<InputError>([&] { model->forward(expected); }) == has("the weight's width"));
    CHECK(message_of<InputError>([&] { attention(x); }) == has("with 2 heads cannot take the shape [2, 5, 4]"));
  });
}

TEST_CASE("the fused layers broadcast and promote dtypes as LibTorch does") {
  on_ranks(1, [] {
    const nn::FusedOperations fused(no_config());
    const at::Tensor x = at::randn({3, 3}).requires_grad_();
    for (const at::Tensor& bias : {at::randn({3, 1}), at::randn({1}), at::randn({3}, at::kDouble)})
      CHECK(fused.gelu(x, bias).allclose(at::gelu(x + bias), 1e-5, 1e-6));
  });
}

TEST_CASE("a norm with a residual has second derivatives only without the plugin") {
  on_ranks(1, [] {
    const nn::FusedOperations fused(no_config());
    const at::Tensor x = at::randn({3, 3}).requires_grad_();
    const auto slope = [&](const nn::FusedOperations& operations) {
      operations.add_and_normalize(x, x, {}, {}).normal.square().sum().backward({}, true, true);
    };
    CHECK(message_of<std::exception>([&] { slope(fused); }) == has("no second derivative"));
    slope(nn::FusedOperations(no_config(), {.uses_plugin = false}));
    CHECK(x.grad().requires_grad());
  });
}

// LibTorch has a oneDNN of its own, some of whose symbols take the place of the plugin's.
TEST_CASE("the fused matmuls are correct on each of oneDNN's older instruction sets") {
  for (const char* set : {"SSE41", "AVX", "AVX2"}) {
    on_ranks(1, [&] {
      INFO(std::string(set));
      setenv("ONEDNN_MAX_CPU_ISA", set, 1);
      const nn::FusedOperations fused(no_config());
      const nn::FusedOperations stock(no_config(), {.uses_plugin = false});
      const at::Tensor targets = at::randint(70, {2, 150}, at::kLong);
      const auto model = [&](const nn::FusedOperations& with) {
        return [&](const Tensors& t) {
          return with.cross_entropy(with.causal_attention(with.project(t[0], t[1], t[2]), 2), t[3], targets);
        };
      };
      compare(model(fused), model(stock), {{2, 150, 65}, {65, 102}, {102}, {70, 34}}, 0.3, false);
    });
  }
}

}  // namespace
}  // namespace drawbar::test::fused_test
