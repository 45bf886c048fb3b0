#include "drawbar/resolved_config.hpp"
#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::named_groups_test {
namespace {

Config with_groups(const std::string& groups) {
  return config_with(2, "gradient_clipping: 0, optimizer: {type: 'SGD', params: {lr: 1, weight_decay: 0.5}}")
      .set("optimizer.groups", groups);
}

TEST_CASE("the first group whose pattern matches takes a parameter, and builds on the program's options for it") {
  const std::string groups =
      "[{names: ['p0', 'p[12]'], params: {lr: 0.25}}, {names: '*[23]', type: 'Lion', params: {lr: 2}}]";
  for (const Config& config : {with_groups(groups), ResolvedConfig(with_groups(groups), 1).config()}) {
    const NamedTensors model = make_parameters({{1}, {1}, {1}, {1}, {1}});
    for (const auto& [name, weight] : model.parameters) weight.detach().fill_(4);
    Engine engine(model, config,
                  {.groups = {{.parameters = {model.parameters[0].second}, .params = "{weight_decay: 0}"}}});
    engine.backward(loss_with_gradients(model, [](size_t /*i*/) { return noise({1}, 0).fill_(3); }));
    engine.step();
    // Lion does not get SGD's decay.
    for (size_t i = 0; const float expected : {4 - (0.25F * 3), 4 - (0.25F * 5), 4 - (0.25F * 5), 4.0F - 2, 4.0F - 5})
      CHECK(model.parameters[i++].second.item<float>() == expected);
    CHECK(engine.learning_rate(4) == 2);
  }
}

TEST_CASE("the error for a faulty entry of optimizer.groups says which entry it is") {
  for (const auto& [groups, message] : std::vector<std::pair<std::string, std::string>>{
           {"{names: 'p0'}", "must be a list"},
           {"[3]", R"("optimizer.groups[0]" is no block)"},
           {"[{names: 'a'}, {params: {}}]", R"("optimizer.groups[1]" needs "names")"},
           {"[{names: [1]}]", R"(needs "names")"},
           {"[{names: 'a', lr: 1}]", R"(has the unknown key "lr")"},
           {"[{names: 'a', type: 2}]", R"(as its "type")"},
           {"[{names: 'a', params: []}]", R"(as its "params")"},
           {"[{names: 'a', params: {lr: -1}}]", R"("optimizer.groups[0]": "optimizer.params.lr")"},
           {"[{names: 'a', type: 'Lino'}]", "lion"}}) {
    CHECK(message_of<InputError>([&] { ResolvedConfig(with_groups(groups), 1); }) == has(message));
  }
}

TEST_CASE("a learning rate that the scheduler would ignore is refused, and one that it scales is taken") {
  const NamedTensors model = make_parameters({{2}, {2}});
  const auto under = [](const std::string& params) {
    return config_with(
        0, "optimizer: {type: 'SGD', params: {lr: 1}}, scheduler: {type: 'WarmupLR', params: " + params + "}");
  };
  const EngineOptions own_rate{.groups = {{.parameters = {model.parameters[0].second}, .params = "{lr: 2}"}}};
  CHECK(message_of<InputError>([&] { Engine(model, under("{warmup_max_lr: 3}"), own_rate); }) ==
        has("groups 0 and 1 differ in \"lr\""));
  CHECK(message_of<InputError>([&] {
          Engine(model, under("{warmup_max_lr: [2, 1]}"), own_rate).set_learning_rate(4);
        }) == has("the scheduler has rates of its own"));
  Engine engine(model, under("{warmup_num_steps: 2, last_batch_iteration: 2}"), own_rate);
  engine.set_learning_rate(4);
  engine.backward(model.parameters[0].second.sum());
  engine.step();
  CHECK(engine.learning_rate() == 4);
}

TEST_CASE("a group of the config that names only parameters of the program's own optimizer is refused") {
  const NamedTensors model = make_parameters({{2}});
  const EngineOptions own{.groups = {{.parameters = {model.parameters[0].second}}},
                          .external_optimizer = ExternalOptimizer{[] {}, false}};
  CHECK(message_of<InputError>([&] { Engine(model, with_groups("[{names: 'p0'}]"), own); }) ==
        has("names \"p0\", which the program's own optimizer updates"));
}

TEST_CASE("a run whose Muon has taken a table for a matrix resumes that way") {
  const Scratch scratch;
  const auto train = [](Engine& engine, const NamedTensors& model, int step) {
    engine.backward(loss_with_gradients(model, [&](size_t) { return noise({6, 4}, step); }));
    engine.step();
  };
  const Config config = config_with(2, "optimizer: {type: 'Muon', params: {lr: 0.1}}");
  const NamedTensors matrix = make_parameters({{6, 4}});
  Engine first(matrix, config);
  train(first, matrix, 0);
  first.save_checkpoint(scratch / "run");
  train(first, matrix, 1);

  NamedTensors table = make_parameters({{6, 4}});
  table.tables.push_back({table.parameters[0].second});
  Engine second(table, config);
  CHECK(second.optimizer_slots(table.parameters[0].second).contains("exp_avg_sq"));
  second.load_checkpoint(scratch / "run");
  train(second, table, 1);
  CHECK(second.master_weight("p0").equal(first.master_weight("p0")));
}

}  // namespace
}  // namespace drawbar::test::named_groups_test
