#include "support/formulas.hpp"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_svd.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

namespace drawbar::test {
namespace {

void move_averages(Reference& r, const at::Tensor& g, const AdamValues& a) {
  r.m = (a.beta1 * r.m) + ((1 - a.beta1) * g);
  r.v = (a.beta2 * r.v) + ((1 - a.beta2) * g * g);
}

double correction(const Reference& r, const AdamValues& a, double beta) {
  return a.corrects ? 1 - std::pow(beta, r.t) : 1;
}

at::Tensor denominator(const Reference& r, const AdamValues& a) {
  return (r.v / correction(r, a, a.beta2)).sqrt() + a.eps;
}

// The Newton-Schulz iteration acts on each singular value alone, so the reference applies it to those.
at::Tensor orthogonalized(const at::Tensor& matrices) {
  auto [u, s, vh] = at::linalg_svd(matrices, false);
  s = s / (s.square().sum(-1, true).sqrt() + 1e-7);
  for (int iteration = 0; iteration < 5; ++iteration) s = (3.4445 * s) - (4.7750 * s.pow(3)) + (2.0315 * s.pow(5));
  return (u * s.unsqueeze(-2)).matmul(vh);
}

}  // namespace

Formula adam(AdamValues values, bool decoupled) {
  return [a = values, decoupled](Reference& r, const at::Tensor& g) {
    move_averages(r, decoupled ? g : g + (a.decay * r.weight), a);
    r.weight =
        r.weight -
        (a.lr * ((r.m / correction(r, a, a.beta1) / denominator(r, a)) + ((decoupled ? a.decay : 0) * r.weight)));
  };
}

Formula lamb(AdamValues values, bool eps_inside, double lowest, double highest) {
  return [=, a = values](Reference& r, const at::Tensor& g) {
    move_averages(r, g, a);
    const at::Tensor u = (r.m / (eps_inside ? (r.v + a.eps).sqrt() : r.v.sqrt() + a.eps)) + (a.decay * r.weight);
    const auto weight_norm = r.weight.norm().item<double>();
    const auto u_norm = u.norm().item<double>();
    r.trust_ratio = weight_norm == 0 || u_norm == 0 ? 1 : std::clamp(weight_norm / u_norm, lowest, highest);
    r.weight = r.weight - (a.lr * std::sqrt(correction(r, a, a.beta2)) / correction(r, a, a.beta1) * r.trust_ratio * u);
  };
}

Formula lion(AdamValues values) {
  return [a = values](Reference& r, const at::Tensor& g) {
    r.weight = (r.weight * (1 - (a.lr * a.decay))) - (a.lr * ((a.beta1 * r.m) + ((1 - a.beta1) * g)).sign());
    r.m = (a.beta2 * r.m) + ((1 - a.beta2) * g);
  };
}

Formula ademamix(AdamValues values, double beta3, double alpha, double warmup_steps) {
  return [=, a = values](Reference& r, const at::Tensor& g) {
    const double share = r.t / warmup_steps;
    const double start = std::log(a.beta1);
    const double end = std::log(beta3);
    const double beta3_now = share >= 1 ? beta3 : std::exp(start * end / (((1 - share) * end) + (share * start)));
    move_averages(r, g, a);
    r.slow = (beta3_now * r.slow) + ((1 - beta3_now) * g);
    const at::Tensor mix = (r.m / correction(r, a, a.beta1)) + (std::min(share * alpha, alpha) * r.slow);
    r.weight = r.weight - (a.lr * ((mix / denominator(r, a)) + (a.decay * r.weight)));
  };
}

Formula sgd(double lr, double momentum, double dampening, double decay, bool nesterov) {
  return [=](Reference& r, const at::Tensor& gradient) {
    const at::Tensor g = gradient + (decay * r.weight);
    r.m = r.t == 1 || momentum == 0 ? g : (momentum * r.m) + ((1 - dampening) * g);
    r.weight = r.weight - (lr * (nesterov ? g + (momentum * r.m) : r.m));
  };
}

Formula adagrad(double lr, double lr_decay, double decay, double start) {
  return [=](Reference& r, const at::Tensor& gradient) {
    const at::Tensor g = gradient + (decay * r.weight);
    r.v = r.v + (g * g);
    r.weight = r.weight - (lr / (1 + ((r.t - 1) * lr_decay)) * g / ((r.v + start).sqrt() + 1e-10));
  };
}

Formula muon(double lr, double momentum, AdamValues others) {
  return [=](Reference& r, const at::Tensor& g) {
    if (g.dim() < 2 || r.name == "Embed.weight") return adam(others, true)(r, g);
    r.m = (momentum * r.m) + ((1 - momentum) * g);
    const at::Tensor x = ((1 - momentum) * g) + (momentum * r.m);
    const double aspect = std::sqrt(std::max(1.0, static_cast<double>(g.size(-2)) / static_cast<double>(g.size(-1))));
    r.weight = (r.weight * (1 - (lr * others.decay))) -
               (lr * aspect * orthogonalized(g.dim() == 4 ? x.flatten(1) : x).reshape_as(g));
  };
}

std::vector<Reference> references_of(const NamedTensors& model) {
  std::vector<Reference> references;
  for (const auto& [name, parameter] : model.parameters) {
    const at::Tensor weight = parameter.detach().to(at::kDouble);
    references.push_back({name, weight, at::zeros_like(weight), at::zeros_like(weight), at::zeros_like(weight)});
  }
  return references;
}

void advance(Reference& reference, const Formula& formula, const at::Tensor& gradient) {
  ++reference.t;
  formula(reference, gradient.to(at::kDouble));
}

}  // namespace drawbar::test
