#include "host/scheduler.hpp"

#include <cmath>

namespace drawbar::host {

void Scheduler::apply(int64_t step, int64_t group, int64_t group_count, Options& options) const {
  Option* lr = find_option(options, "lr");
  if (lr == nullptr || !lr->is_set) {
    instance_.fail(DRAWBAR_BAD_INPUT, "the optimizer has no option \"lr\" to schedule; remove the scheduler");
  }
  Option* betas = find_option(options, "betas");
  const bool has_betas = betas != nullptr && betas->numbers.size() >= 2;
  drawbar_rates rates{sizeof(drawbar_rates),
                      step,
                      group,
                      group_count,
                      lr->number,
                      has_betas ? betas->numbers[0] : NAN,
                      has_betas ? betas->numbers[1] : NAN};
  instance_.check(table_.schedule(instance_.get(), &rates));

  const auto is_beta = [](double beta) { return beta >= 0 && beta < 1; };
  if (!std::isfinite(rates.lr) || rates.lr < 0 || (has_betas && !(is_beta(rates.beta1) && is_beta(rates.beta2)))) {
    instance_.fail(DRAWBAR_FAILURE, "at step " + std::to_string(step) + " it gave a rate that is negative or not " +
                                        "finite, or a beta outside [0, 1)");
  }
  lr->number = rates.lr;
  if (has_betas) {
    betas->numbers[0] = rates.beta1;
    betas->numbers[1] = rates.beta2;
  }
}

}  // namespace drawbar::host
