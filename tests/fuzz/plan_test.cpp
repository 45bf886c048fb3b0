#include <ATen/TensorOperators.h>

#include <random>

#include "support/check.hpp"
#include "support/models.hpp"

namespace drawbar::test::plan_test {
namespace {

// Makes parameters of random shapes, including scalars and empty tensors. The first half are in units.
NamedTensors random_model(std::mt19937& random) {
  std::vector<std::vector<int64_t>> shapes(1 + (random() % 8));
  for (std::vector<int64_t>& shape : shapes) {
    shape.resize(random() % 4);
    for (int64_t& size : shape) size = static_cast<int64_t>(random() % 12);
  }
  shapes.push_back({1});
  NamedTensors model = make_parameters(shapes);
  for (size_t i = 0; i < shapes.size() / 2; ++i) model.units.emplace_back(Unit::Tensors{model.parameters[i].second});
  return model;
}

void check_one_step(unsigned seed) {
  std::mt19937 random(seed);
  const NamedTensors model = random_model(random);
  std::vector<at::Tensor> expected;
  std::vector<at::Tensor> all;
  double squares = 0;
  const auto gradient_of = [&](size_t i) {
    return summable(model.parameters[i].second.sizes(), static_cast<int64_t>(i));
  };
  for (const auto& [name, tensor] : model.parameters) {
    squares += gradient_of(all.size()).square().sum().item<double>();
    expected.push_back(tensor.detach() - gradient_of(all.size()));
    all.push_back(tensor);
  }
  Engine engine(model, config_with(static_cast<int>(seed % stage_count),
                                   "optimizer: {type: 'SGD', params: {lr: 1}}, gradient_clipping: 0")
                           .set("sharding.params.bucket_size", std::to_string(1 + (random() % 300))));
  at::Tensor loss = all.back().new_zeros({});
  for (size_t i = 0; i < all.size(); ++i) {
    const auto work = [&, i](const Unit::Tensors& /*none*/) { return Unit::Tensors{all[i].mul(gradient_of(i)).sum()}; };
    loss = loss + (i < model.units.size() ? model.units[i].run(work, {}) : work({}))[0];
  }
  engine.backward(loss);
  engine.step();
  CHECK(engine.gradient_norm() == doctest::Approx(std::sqrt(squares)).epsilon(1e-6));
  engine.with_whole(all, [&] {
    for (size_t i = 0; i < all.size(); ++i) CHECK(all[i].allclose(expected[i], 0, 1e-6));
  });
}

TEST_CASE("for any shapes, buckets, stage and ranks, each element is counted once and updated once") {
  for (const unsigned ranks : {1U, 2U, 3U, 5U}) {
    on_ranks(static_cast<int>(ranks), [&] {
      for (unsigned seed = 100 * ranks; seed < (100 * ranks) + 40; ++seed) {
        CAPTURE(seed);
        check_one_step(seed);
      }
    });
  }
}

}  // namespace
}  // namespace drawbar::test::plan_test
