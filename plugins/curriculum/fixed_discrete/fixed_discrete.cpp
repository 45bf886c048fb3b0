#include <cmath>
#include <drawbar/sdk/curriculum.hpp>
#include <vector>

namespace drawbar::curriculum {
namespace {

std::vector<int64_t> whole_numbers(const sdk::Options& options, const std::string& name) {
  std::vector<int64_t> numbers;
  for (const double number : options.numbers(name)) {
    sdk::require(number == std::floor(number), "\"" + name + "\" must hold whole numbers");
    numbers.push_back(static_cast<int64_t>(number));
  }
  return numbers;
}

class FixedDiscrete {
 public:
  static constexpr sdk::About about{"fixed_discrete", DRAWBAR_VERSION, "a list of difficulties, each up to a step"};
  static constexpr std::array options{
      sdk::option("difficulty", DRAWBAR_OPTION_NUMBERS, sdk::required, "[-1e15, 1e15]", "the difficulties in turn"),
      sdk::option("max_step", DRAWBAR_OPTION_NUMBERS, sdk::unset, "[1, 1e15]", "the last step of each but the last"),
  };

  explicit FixedDiscrete(const sdk::Setup& setup)
      : difficulties_(whole_numbers(setup.options, "difficulty")),
        last_steps_(whole_numbers(setup.options, "max_step")) {
    sdk::require(difficulties_.size() == last_steps_.size() + 1,
                 "\"difficulty\" has " + std::to_string(difficulties_.size()) + " values and \"max_step\" " +
                     std::to_string(last_steps_.size()) +
                     "; give \"max_step\" one fewer, since the last difficulty has no end");
    sdk::require(std::ranges::is_sorted(last_steps_), "\"max_step\" must not fall; sort it");
  }

  // As in DeepSpeed, a difficulty that has reached the maximum stays.
  int64_t difficulty(const drawbar_lesson& lesson) const {
    if (lesson.min_difficulty == lesson.max_difficulty) return lesson.max_difficulty;
    sdk::require(lesson.step > 1 || lesson.min_difficulty < 1 || std::ranges::min(difficulties_) >= 1,
                 R"("difficulty" has a value below 1, and so below "min_difficulty"; raise it)");
    size_t i = 0;
    while (i < last_steps_.size() && lesson.step > last_steps_[i] && difficulties_[i] < lesson.max_difficulty) ++i;
    return difficulties_[i];
  }

 private:
  std::vector<int64_t> difficulties_;
  std::vector<int64_t> last_steps_;
};

}  // namespace
}  // namespace drawbar::curriculum

DRAWBAR_EXPORT(drawbar::sdk::curriculum<drawbar::curriculum::FixedDiscrete>)
