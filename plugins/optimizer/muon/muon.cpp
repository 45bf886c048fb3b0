#include <cctype>
#include <set>
#include <sstream>

#include "newton_schulz.hpp"
#include "optimizer/common/adam.hpp"

namespace drawbar::optimizer {
namespace {

class Muon {
 public:
  static constexpr sdk::About about{"muon", DRAWBAR_VERSION,
                                    "orthogonalized momentum for matrices, and AdamW for the other tensors", all_types};
  static constexpr const char* state_schema = "muon/1";
  static constexpr std::array slots = moment_slots;  // a matrix uses only the first slot, for its momentum
  static constexpr std::array options{
      lr_option("0.02"),
      sdk::number("muon_lr", sdk::unset, "[0, inf)", "rate of the matrices; a schedule moves it in proportion to lr"),
      sdk::number("adam_lr", sdk::unset, "[0, inf)", "rate of the other tensors, likewise"),
      sdk::number("momentum", "0.95", "[0, 1)", "decay rate of a matrix's momentum"),
      weight_decay_option("0"),
      sdk::option("ns_method", DRAWBAR_OPTION_TEXT, "\"gram\"", "gram|standard",
                  "with 16-bit weights, iterate in fp16 (gram) or bf16 (standard) if the device has it; else in fp32"),
      betas_option("[0.9, 0.95]"),
      eps_option("1e-10"),
      sdk::option("adam_names", DRAWBAR_OPTION_TEXT, "\"embed|lm_head\"", sdk::any_value,
                  "a matrix whose name holds one of these words, in any letter case, gets AdamW too"),
      sdk::option("table_names", DRAWBAR_OPTION_TEXT, sdk::unset, sdk::any_value,
                  "whole names of further matrices that get AdamW; unset, the model's embedding tables"),
  };

  explicit Muon(const sdk::Setup& setup)
      : configured_lr_(setup.options.number("lr")),
        adam_words_(words_in(lower_case(setup.options.text("adam_names")))) {
    if (setup.options.is_set("table_names")) tables_ = words_in(std::string(setup.options.text("table_names")));
  }

  void describe_needs(const drawbar_parameter& parameter, drawbar_needs& needs) const {
    const std::string name = lower_case(parameter.name);
    const auto is_in_name = [&](const std::string& word) { return name.find(word) != std::string::npos; };
    if (parameter.dimensions < 2 || std::ranges::any_of(adam_words_, is_in_name) || tables_.contains(parameter.name))
      return;
    needs.whole = 1;
    needs.unused_slots = 1U << 1U;
  }

  void update(const sdk::Step& step, sdk::Slices slices) const {
    std::vector<const drawbar_slice*> matrices;
    std::vector<const drawbar_slice*> others;
    for (const drawbar_slice* slice : slices) (slice->state[1] == nullptr ? matrices : others).push_back(slice);
    fused_pass<0, 1>(step, others, adam_rule(step, rate(step, "adam_lr"), true, BiasCorrection(step, true)));
    for (const drawbar_slice* matrix : matrices) update_matrix(step, *matrix);
  }

 private:
  static std::string lower_case(std::string_view text) {
    std::string lower(text);
    for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    return lower;
  }

  static std::set<std::string> words_in(const std::string& text) {
    std::set<std::string> words;
    std::istringstream stream(text);
    for (std::string word; std::getline(stream, word, '|');) {
      if (!word.empty()) words.insert(word);
    }
    return words;
  }

  static drawbar_type iteration_type(const sdk::Step& step, const drawbar_slice& slice) {
    const drawbar_type half = step.options.text("ns_method") == "gram" ? DRAWBAR_FP16 : DRAWBAR_BF16;
    const bool uses_half = slice.weight.type != DRAWBAR_FP32 && step.host->has_fast_matmul(step.device, half) != 0;
    return uses_half ? half : drawbar_type{DRAWBAR_FP32};
  }

  double rate(const sdk::Step& step, const char* own_option) const {
    const double lr = step.options.number("lr");
    if (!step.options.is_set(own_option)) return lr;
    return step.options.number(own_option) * (configured_lr_ > 0 ? lr / configured_lr_ : 1);
  }

  void update_matrix(const sdk::Step& step, const drawbar_slice& slice) const {
    std::vector<float> direction(static_cast<size_t>(slice.count));
    simd::widen(slice.gradient, step.gradient_scale, direction.data());
    const auto apply_nesterov = [beta = float_option(step, "momentum"),
                                 one_minus_beta = static_cast<float>(1 - step.options.number("momentum"))](
                                    float& gradient, float& momentum) {
      momentum = (beta * momentum) + (one_minus_beta * gradient);
      gradient = (one_minus_beta * gradient) + (beta * momentum);
    };
    apply_rule(apply_nesterov, slice.count, direction.data(), slice.state[0]);

    // A 4-D convolution weight is flattened into one matrix. In other tensors, leading dimensions are batch dimensions.
    const std::span shape(slice.parameter->shape, static_cast<size_t>(slice.parameter->dimensions));
    const int64_t height = shape[shape.size() - 2];
    const int64_t width = shape.back();
    const int64_t rows = shape.size() == 4 ? shape[0] : height;
    const auto size = static_cast<size_t>(shape.size() == 4 ? slice.count : height * width);
    for (size_t first = 0; first < direction.size(); first += size) {
      orthogonalize(*step.host, std::span(direction).subspan(first, size), rows, iteration_type(step, slice));
    }

    const double lr = rate(step, "muon_lr");
    const double aspect = std::sqrt(std::max(1.0, static_cast<double>(height) / static_cast<double>(width)));
    const auto descend = [decoupled_decay = static_cast<float>(lr * step.options.number("weight_decay")),
                          step_size = static_cast<float>(lr * aspect)](float& weight, float update_value) {
      weight -= (decoupled_decay * weight) + (step_size * update_value);
    };
    apply_rule(descend, slice.count, slice.master, direction.data());
    write_weight({&slice, 0, slice.count});
  }

  double configured_lr_;
  std::set<std::string> adam_words_;
  std::set<std::string> tables_;
};

}  // namespace
}  // namespace drawbar::optimizer

DRAWBAR_EXPORT(drawbar::sdk::optimizer<drawbar::optimizer::Muon>)
