#include "host/scheduler.hpp"

#include <cmath>

#include "config/settings.hpp"
#include "support/check.hpp"

namespace drawbar::test::scheduler_test {
namespace {

// Returns the options that the scheduler gives at that step to an Adam whose learning rate is 2.
host::Options options_at(const std::string& scheduler, int64_t step, int64_t group = 0, int64_t groups = 1) {
  const config::Settings settings = config::resolve(
      Config::parse("train_batch_size: 1, optimizer: {type: 'Adam', params: {lr: 2}}, scheduler: " + scheduler), 1);
  host::Options options = settings.optimizer.value().options;
  host::Scheduler(settings.scheduler.value()).apply(step, group, groups, options);
  return options;
}

double rate_at(const std::string& scheduler, int64_t step, int64_t group = 0, int64_t groups = 1) {
  const host::Options options = options_at(scheduler, step, group, groups);
  return host::find_option(options, "lr")->number;
}

void check_rates(const std::string& scheduler, const std::vector<double>& from_step_one) {
  for (int64_t step = 1; const double rate : from_step_one) {
    CAPTURE(scheduler);
    CAPTURE(step);
    CHECK(rate_at(scheduler, step++) == doctest::Approx(rate).epsilon(1e-12));
  }
}

TEST_CASE("WarmupLR holds its lowest rate for two steps, as DeepSpeed's does") {
  check_rates("{type: 'WarmupLR', params: {warmup_num_steps: 4}}", {0, 0, 1, std::log2(3), 2, 2, 2});
  check_rates(
      "{type: 'WarmupLR', params: {warmup_num_steps: 4, warmup_type: 'linear', warmup_min_lr: 1, warmup_max_lr: 5}}",
      {1, 1, 2, 3, 4, 5, 5});
  check_rates("{type: 'WarmupLR', params: {warmup_num_steps: 4, warmup_type: 'linear', last_batch_iteration: 2}}",
              {1, 1.5, 2});
}

TEST_CASE("WarmupDecayLR ends at its lowest rate") {
  check_rates(
      "{type: 'WarmupDecayLR', params: {warmup_num_steps: 2, total_num_steps: 6, warmup_min_lr: 1, warmup_max_lr: 5}}",
      {1, 1, 5, 5, 4, 3, 2, 1, 1});
  check_rates("{type: 'WarmupDecayLR', params: {warmup_num_steps: 2, total_num_steps: 6}}", {0, 0, 0.001});
}

TEST_CASE("WarmupCosineLR starts at zero and holds its last rate") {
  check_rates(
      "{type: 'WarmupCosineLR', params: {warmup_num_steps: 2, total_num_steps: 5, warmup_type: 'linear', "
      "warmup_min_ratio: 0.5, cos_min_ratio: 0.2}}",
      {0, 1, 1.5, 1.6, 0.8, 0.4, 0.4, 0.4});
}

TEST_CASE("a scheduler whose total steps equal its warm-up steps gives finite learning rates") {
  check_rates("{type: 'WarmupDecayLR', params: {warmup_num_steps: 2, total_num_steps: 2, warmup_max_lr: 1}}",
              {0, 0, 1, 0, 0});
  check_rates("{type: 'WarmupCosineLR', params: {warmup_num_steps: 2, total_num_steps: 2, cos_min_ratio: 0.1}}",
              {0, 0, 2, 0.2, 0.2});
}

TEST_CASE("LRRangeTest rises smoothly or in stairs") {
  const std::string start =
      "{type: 'LRRangeTest', params: {lr_range_test_min_lr: 1, lr_range_test_step_size: 2, lr_range_test_step_rate: 3";
  check_rates(start + "}}", {1, 2.5, 4, 5.5});
  check_rates(start + ", lr_range_test_staircase: true}}", {1, 1, 4, 4, 7});
}

TEST_CASE("OneCycle rises, falls and decays, with the momentum opposite and below one") {
  const std::string start = "{type: 'OneCycle', params: {cycle_min_lr: 1, cycle_max_lr: 5, cycle_first_step_size: 4, ";
  const std::string cycle =
      start + "cycle_second_step_size: 2, decay_step_size: 2, decay_lr_rate: 2, decay_mom_rate: 0.1}}";
  check_rates(cycle, {1, 2, 3, 4, 5, 3, 1, 0.5, 1.0 / 3});
  check_rates(start + "cycle_first_stair_count: 2}}", {1, 1, 3, 3, 5, 3, 3, 1, 1, 1});
  const auto betas_at = [&](int64_t step) {
    const host::Options options = options_at(cycle, step);
    return host::find_option(options, "betas")->numbers;
  };
  for (int64_t step = 1; const double beta1 : {0.8, 0.875, 0.85, 0.825, 0.8, 0.85, 0.9, 0.945}) {
    CHECK(betas_at(step)[0] == near(beta1, 1e-12));
    CHECK(betas_at(step++)[1] == 0.99);
  }
  CHECK(betas_at(1000)[0] < 1);
}

TEST_CASE("torch's schedulers follow their closed forms") {
  check_rates("{type: 'constant'}", {2, 2});
  check_rates("{type: 'ConstantLR', params: {factor: 0.25, total_iters: 2}}", {0.5, 0.5, 2});
  check_rates("{type: 'StepLR', params: {step_size: 2, gamma: 0.5}}", {2, 2, 1, 1, 0.5});
  check_rates("{type: 'CosineAnnealingLR', params: {T_max: 3, eta_min: 1}}", {2, 1.75, 1.25, 1, 1.25});
  check_rates("{type: 'LinearLR', params: {start_factor: 0.5, end_factor: 0, total_iters: 4}}",
              {1, 0.75, 0.5, 0.25, 0, 0});
}

TEST_CASE("a list of learning rates gives each parameter group its own, and must have one for each group") {
  const std::string scheduler = "{type: 'WarmupLR', params: {warmup_num_steps: 2, warmup_max_lr: [3, 7]}}";
  CHECK(rate_at(scheduler, 9, 0, 2) == 3);
  CHECK(rate_at(scheduler, 9, 1, 2) == 7);
  CHECK(message_of<InputError>([&] { rate_at(scheduler, 1, 0, 3); }) ==
        has("warmup_max_lr has 2 values for 3 parameter groups"));
}

}  // namespace
}  // namespace drawbar::test::scheduler_test
