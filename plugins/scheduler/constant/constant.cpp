#include <drawbar/sdk/scheduler.hpp>

namespace drawbar::scheduler {
namespace {

class Constant {
 public:
  static constexpr sdk::About about{"constant", DRAWBAR_VERSION,
                                    "the optimizer's rate, or a fixed share of it (torch's ConstantLR)"};
  static constexpr std::array options{
      sdk::number("factor", "1", "[0, 1]", "the share of the optimizer's rate"),
      sdk::integer("total_iters", sdk::unset, "[0, inf)", "steps for which the factor holds; unset, for ever"),
  };

  explicit Constant(const sdk::Setup& setup)
      : factor_(setup.options.number("factor")),
        steps_(setup.options.is_set("total_iters") ? setup.options.integer("total_iters") : INT64_MAX) {}

  void schedule(drawbar_rates& rates) const {
    if (rates.step <= steps_) rates.lr *= factor_;
  }

 private:
  double factor_;
  int64_t steps_;
};

}  // namespace
}  // namespace drawbar::scheduler

DRAWBAR_EXPORT(drawbar::sdk::scheduler<drawbar::scheduler::Constant>)
