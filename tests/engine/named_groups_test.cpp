#include "drawbar/resolved_config.hpp"
#include "support/check.hpp"
#include "support/models.hpp"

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

}  // namespace
}  // namespace drawbar::test::named_groups_test
