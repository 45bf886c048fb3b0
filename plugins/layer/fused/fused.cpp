// Registers the plugin: its options, its operations, and the sample inputs that `drawbar conform` checks them on.
#include "fused.hpp"

#include <cstring>

namespace drawbar::fused {
namespace {

void give_random(const Call& call, std::initializer_list<std::vector<int64_t>> shapes) {
  for (int64_t index = 0; const std::vector<int64_t>& shape : shapes) call.give(index++, call.make_random(shape));
}

// The sample's weight is square, so it suits both `linear` and `project`.
void sample_linear(const Settings& /*settings*/, const Call& call) { give_random(call, {{2, 3, 5}, {5, 5}, {5}}); }
void sample_4bit(const Settings& /*settings*/, const Call& call) {
  const auto as_bytes = [&](int64_t count, const std::vector<int64_t>& shape) {
    const Tensor bytes = call.make(DRAWBAR_UINT8, sdk::host_memory, shape);
    std::memcpy(bytes.buffer().data, call.make_random({count}).buffer().data, static_cast<size_t>(bytes.count()));
    return bytes;
  };
  const std::array inputs{
      call.make_random({2, 3, 8}), as_bytes(5, {5, 4}), call.make_random({5}),
      as_bytes(16, {64}),          as_bytes(2, {8}),    call.make_from(std::vector<int64_t>{32, 0})};
  for (int64_t index = 0; const Tensor input : inputs) call.give(index++, input);
}
void sample_gelu(const Settings& /*settings*/, const Call& call) { give_random(call, {{3, 19}, {19}}); }
void sample_norm(const Settings& /*settings*/, const Call& call) { give_random(call, {{3, 19}, {19}, {19}, {3, 19}}); }
void sample_swiglu(const Settings& /*settings*/, const Call& call) { give_random(call, {{3, 19}, {3, 19}}); }
void sample_rotary(const Settings& /*settings*/, const Call& call) {
  give_random(call, {{2, 3, 4, 6}, {2, 3, 2, 6}, {2, 3, 2, 6}});
}
void sample_attention(const Settings& /*settings*/, const Call& call) {
  give_random(call, {{2, 3, 3, 2, 3}});
  call.give(1, call.make_from(std::vector<int64_t>{0, 1, 0, 2, 0, 3, 0, 0, 1, 3, 2, 3}));
}
void sample_logits(const Settings& /*settings*/, const Call& call) {
  give_random(call, {{3, 19}});
  call.give(1, call.make_from(std::vector<int64_t>{18, -100, 0}));
}
void sample_head(const Settings& /*settings*/, const Call& call) {
  give_random(call, {{3, 5}, {19, 5}});
  call.give(2, call.make_from(std::vector<int64_t>{18, -100, 0}));
}

struct Fused : Settings {
  static constexpr sdk::About about{"fused", DRAWBAR_VERSION, "the layers of a transformer, fast on a CPU"};
  static constexpr std::array options{
      sdk::number("eps", "1e-5", "[0, inf)", "added to the variance of LayerNorm and RMSNorm"),
      sdk::option("approximate", DRAWBAR_OPTION_TEXT, "\"none\"", "none|tanh", "how GELU is computed"),
      sdk::integer("kept_logits", "16777216", "[0, inf)",
                   "how many logits are kept for backward; the rest are recomputed"),
  };
  static constexpr std::array operations{
      sdk::operation<Fused, linear, linear_backward, sample_linear>("linear"),
      sdk::operation<Fused, linear_4bit, linear_4bit_backward, sample_4bit>("linear_4bit"),
      sdk::operation<Fused, project, project_backward, sample_linear>("project"),
      sdk::operation<Fused, gelu, gelu_backward, sample_gelu>("gelu"),
      sdk::operation<Fused, layer_norm, layer_norm_backward, sample_norm>("layer_norm"),
      sdk::operation<Fused, rms_norm, rms_norm_backward, sample_norm>("rms_norm"),
      sdk::operation<Fused, swiglu, swiglu_backward, sample_swiglu>("swiglu"),
      sdk::operation<Fused, rotary, rotary_backward, sample_rotary>("rotary"),
      sdk::operation<Fused, attention, attention_backward, sample_attention>("attention"),
      sdk::operation<Fused, cross_entropy, head_backward, sample_head>("cross_entropy"),
      sdk::operation<Fused, head_statistics, head_backward, sample_head>("head_statistics"),
      sdk::operation<Fused, logit_cross_entropy, logit_cross_entropy_backward, sample_logits>("logit_cross_entropy"),
  };

  explicit Fused(const sdk::Setup& setup)
      : Settings{setup.host, static_cast<float>(setup.options.number("eps")),
                 setup.options.text("approximate") == "none", setup.options.integer("kept_logits")} {}
};

}  // namespace
}  // namespace drawbar::fused

DRAWBAR_EXPORT(drawbar::sdk::layer<drawbar::fused::Fused>)
