// A basic optimizer in C++ that uses what ABI 1.2 has added. It is SGD, with the gradient copied into scratch memory.
#include <array>
#include <cmath>
#include <drawbar/sdk/optimizer.hpp>

namespace {

namespace sdk = drawbar::sdk;

class Scratchy {
 public:
  static constexpr sdk::About about{"scratchy", "1", ""};
  static constexpr const char* state_schema = "scratchy/1";
  static constexpr std::array<drawbar_slot, 0> slots{};
  static constexpr std::array options{sdk::number("lr", "0.001", "[0, inf)", "learning rate")};

  void update(const sdk::Step& step, const drawbar_tile& tile) const {
    const auto count = static_cast<size_t>(tile.count);
    float* copy = sdk::scratch<float>(step, tile, fault_ == "too_much_scratch" ? size_t{1} << 60U : count).data();
    // The sum is right only if the memory is zeroed.
    for (size_t i = 0; i < count; ++i) copy[i] += tile.gradient[i];
    if (fault_ == "scratch_overrun") copy[count] = 1;
    if (fault_ == "fails_in_one_tile" && step.number == 3 && tile.offset == 0) throw sdk::Error("the sky has fallen");
    if (fault_ == "overlaps") {
      const drawbar_buffer one{copy, 1, DRAWBAR_FP32, step.device};
      const drawbar_matmul square{sizeof(drawbar_matmul), one, one, one, 1, 1, 1, 0, 0, 1, 0};
      sdk::check(step.host->matmul(&square));
    }
    if (fault_ == "decomposes_nan") {
      copy[0] = NAN;
      const drawbar_buffer one{copy, 1, DRAWBAR_FP32, step.device};
      const drawbar_eigen request{sizeof(drawbar_eigen), one, one, {}, 1};
      sdk::check(step.host->symmetric_eigen(&request));
    }
    for (size_t i = 0; i < count; ++i) tile.weight[i] -= static_cast<float>(step.options.number("lr")) * copy[i];
  }

 private:
  std::string fault_ = std::getenv("FAULT") != nullptr ? std::getenv("FAULT") : "";
};

}  // namespace

DRAWBAR_EXPORT(sdk::optimizer<Scratchy>)
