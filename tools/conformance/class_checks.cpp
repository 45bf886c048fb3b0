// The checks that only an optimizer class of Python gets. An engine runs such a class on whole tensors, so what can go
// wrong is the spreading of tensors over the ranks, and the class's state_dict.
#include "config/choice.hpp"
#include "conformance/optimizer_comparison.hpp"
#include "drawbar/packages.hpp"
#include "drawbar/world.hpp"
#include "os/environment.hpp"

namespace drawbar::conformance {
namespace {

namespace fs = std::filesystem;

// One instance of the class, with the weights that it has come to.
class ClassRun {
 public:
  // Without a stage, the class runs by itself.
  ClassRun(const host::Choice& choice, Shapes shapes, std::optional<int> stage = {})
      : shapes_(std::move(shapes)),
        weights_(first_weights(shapes_)),
        params_(config::to_json(choice).at("params").dump()),
        trial_(packages().start_trial(choice.plugin.file(), tensors_with(Values(shapes_.size())), params_,
                                      stage ? std::optional(engine_at(*stage)) : std::nullopt)) {}

  const ClassTrial& trial() const { return trial_; }
  const Values& weights() const { return weights_; }

  // An empty list leaves its tensor without a gradient.
  void step(const Values& gradients) {
    trial_.step(tensors_with(gradients), params_);
    note_progress();
  }

 private:
  static TrialEngine engine_at(int stage) {
    const Json config{{"train_batch_size", 6},
                      {"gradient_clipping", 0},
                      {"gradient_allreduce_op", "sum"},
                      {"device", "cpu"},
                      {"zero_optimization", {{"stage", stage}, {"stage3_param_persistence_threshold", 0}}}};
    return {config.dump(), fs::temp_directory_path() / os::placement().job};
  }

  std::vector<TrialTensor> tensors_with(const Values& gradients) {
    std::vector<TrialTensor> tensors;
    tensors.reserve(shapes_.size());
    for (size_t i = 0; i < shapes_.size(); ++i)
      tensors.push_back({name_of(shapes_, i), shapes_[i], weights_[i], gradients[i]});
    return tensors;
  }

  Shapes shapes_;
  Values weights_;
  std::string params_;
  ClassTrial trial_;
};

void expect_same(const Values& actual, const ClassRun& alone, const Shapes& shapes, uint32_t step,
                 const std::string& when) {
  const double tolerance = rounding_tolerance(distance(alone.weights(), first_weights(shapes)), step);
  expect_close(actual, alone.weights(), tolerance, when + ": after step " + std::to_string(step), shapes);
}

// Two instances each get the gradients of every other tensor, as two ranks would.
void expect_uncoupled(const host::Choice& choice, const Workload& workload) {
  const Shapes& shapes = workload.shapes;
  ClassRun alone(choice, shapes);
  std::array owners{ClassRun(choice, shapes), ClassRun(choice, shapes)};
  for (uint32_t step = 1; step <= workload.steps; ++step) {
    const Values gradients = gradients_at(shapes, step);
    alone.step(gradients);
    Values joined(shapes.size());
    for (size_t owner = 0; owner < owners.size(); ++owner) {
      Values own(shapes.size());
      for (size_t i = owner; i < shapes.size(); i += owners.size()) own[i] = gradients[i];
      owners.at(owner).step(own);
      for (size_t i = owner; i < shapes.size(); i += owners.size()) joined[i] = owners.at(owner).weights()[i];
    }
    expect_same(joined, alone, shapes, step, "with the gradients of only half the tensors");
  }
}

std::string check_coupling(const Subject& subject) {
  const host::Choice choice = subject.choice(bold_rate(subject));
  const bool couples = ClassRun(choice, usual_workload().shapes).trial().couples_tensors;
  try {
    for (const Workload& workload : all_workloads()) expect_uncoupled(choice, workload);
  } catch (const Error&) {
    if (!couples) throw;
    return "it couples them, and runs on rank 0";
  }
  return couples ? "it runs on rank 0, though no trial showed coupling; if it has none, set couples_tensors = False"
                 : "it does not couple them, and is spread over the ranks";
}

// Takes the steps from `first` to `last` in the engine, and all up to `last` in one process.
void compare_steps(const host::Choice& choice, ClassRun& in_engine, uint32_t first, uint32_t last,
                   const std::string& when) {
  const Shapes shapes = usual_workload().shapes;
  std::optional<ClassRun> alone;
  if (rank() == 0) alone.emplace(choice, shapes);
  for (uint32_t step = 1; step <= last; ++step) {
    const Values gradients = gradients_at(shapes, step);
    if (alone) alone->step(gradients);
    if (step < first) continue;
    in_engine.step(share_of(gradients, shapes, rank(), world_size()));
    if (alone) expect_same(in_engine.weights(), *alone, shapes, step, when);
  }
}

std::string check_stages(const Subject& subject) {
  const host::Choice choice = subject.choice(bold_rate(subject));
  for (int stage = 0; stage <= 3; ++stage) {
    ClassRun run(choice, usual_workload().shapes, stage);
    compare_steps(choice, run, 1, usual_workload().steps, "at stage " + std::to_string(stage));
  }
  return "";
}

// The job of 2 ranks saves, and the later one of 3 goes on.
std::string check_resume(const Subject& subject) {
  constexpr uint32_t saved_at = 47;  // a prime, so that the save falls in the middle of any periodic work
  const host::Choice choice = subject.choice(bold_rate(subject));
  const fs::path folder = fs::temp_directory_path() / "run";
  const bool saves = world_size() == 2;
  ClassRun run(choice, usual_workload().shapes, saves ? 3 : 1);
  if (saves) {
    compare_steps(choice, run, 1, saved_at, "before the save");
    run.trial().save(folder);
  } else {
    run.trial().load(folder);
    compare_steps(choice, run, saved_at + 1, usual_workload().steps, "resumed at step " + std::to_string(saved_at));
  }
  return "";
}

}  // namespace

std::vector<Check> class_checks(const Subject& subject) {
  // These checks of plugins hold for a class too. The others are about slices and slots.
  const std::map<std::string, std::string> fixes{
      {"update", "check the update on a few numbers by hand; it gets fp32 tensors of 1 to 4 dimensions"},
      {"options", "narrow that option's range in its annotation, or raise ValueError in the constructor"},
      {"zeros", ""},
      {"shapes", ""},
      {"long", ""},
      {"determinism", "keep no state in the class or the module, and draw random numbers only from torch"},
      {"descent", ""},
      {"schedule", R"(read "lr" and "betas" from each group of self.param_groups, in each step)"}};
  std::vector<Check> checks = optimizer_checks(subject);
  std::erase_if(checks, [&](const Check& check) { return !fixes.contains(check.name); });
  for (Check& check : checks) check.fix = fixes.at(check.name).empty() ? check.fix : fixes.at(check.name);
  checks.insert(
      checks.end(),
      {{"coupling",
        "its couples_tensors is true to what it does",
        "set couples_tensors = True if a tensor's update depends on other tensors, or on random numbers that they "
        "draw from too; else skip each parameter whose grad is None",
        [=] { return check_coupling(subject); },
        {1},
        true},
       {"stages",
        "3 ranks give the one-process result at each ZeRO stage",
        "use only the parameters, their gradients and the optimizer's own state within step, and no collective",
        [=] { return check_stages(subject); },
        {3},
        true},
       {"resume",
        "a checkpoint of 2 ranks goes on exactly on 3, at another stage",
        "keep all that lasts between steps in self.state or self.param_groups, as tensors and plain values",
        [=] { return check_resume(subject); },
        {2, 3}}});
  return checks;
}

}  // namespace drawbar::conformance
