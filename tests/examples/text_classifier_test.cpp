#include <random>

#include "support/runs.hpp"

namespace drawbar::test::text_classifier_test {
namespace {

// Only the order of two words tells the classes apart, so single words can do no better than a guess.
std::string ordered_pairs(int lines) {
  std::minstd_rand random(static_cast<unsigned>(lines));
  std::string text = "\xEF\xBB\xBF";
  for (int line = 0; line < lines; ++line) {
    const bool is_rising = random() % 2 == 0;
    text += std::string(is_rising ? "__label__up" : "__label__down") + " w" + std::to_string(random() % 50) +
            (is_rising ? " low high w" : " high low w") + std::to_string(random() % 50) + "\r\n";
  }
  return text;
}

TEST_CASE("the text classifier learns from word pairs, with and without tensor parallelism") {
  const Scratch scratch;
  scratch.write("lines.txt", ordered_pairs(2000));
  const auto accuracy = [&](const std::string& arguments) {
    const Result result =
        scratch.run("drawbar launch --ranks 2 -- text_classifier lines.txt --epochs 2 --width 5 " + arguments);
    REQUIRE_MESSAGE(result.status == 0, result.err);
    return std::stod(result.out.substr(result.out.rfind(' ')));
  };
  CHECK(accuracy("") > 0.98);
  CHECK(accuracy("--tensor-parallel 2") > 0.98);
  CHECK(accuracy("--ngrams 1 --rows 1000") < 0.65);

  scratch.write("lines.txt", "__label__a x\n\nno label\n");
  const Result refusal = scratch.run("drawbar launch --ranks 2 -- text_classifier lines.txt");
  CHECK(refusal.status == 2);
  CHECK(refusal.err == has("lines.txt:3: there is no label"));
}

}  // namespace
}  // namespace drawbar::test::text_classifier_test
