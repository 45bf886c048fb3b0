#include "config/document.hpp"
#include "host/device.hpp"
#include "host/instance.hpp"
#include "process/log.hpp"
#include "train/request.hpp"

namespace drawbar::train {
namespace {

constexpr const char* default_optimizer =
    R"({"type": "AdamW", "params": {"lr": 1e-3, "betas": [0.9, 0.99], "weight_decay": 0.1}})";

// A built-in block gives way as soon as an override contradicts it.
Config built_in_config(const Request& request) {
  Config config = Config::parse("{}", "built-in config");
  Config overrides = config;
  apply_overrides(overrides, request.overrides);
  if (!overrides.has("sharding.type")) config.set("zero_optimization.stage", "2");
  if (!overrides.has("optimizer.type")) config.set("optimizer", default_optimizer);
  if (!overrides.has("scheduler.type")) {
    config.set("scheduler", R"({"type": "WarmupCosineLR", "params": {"warmup_type": "linear", "cos_min_ratio": 0.1}})");
    config.set("scheduler.params.warmup_num_steps", std::to_string(request.steps / 20));
    config.set("scheduler.params.total_num_steps", "auto");
  }
  const bool is_on_gpu = overrides.document().at("device") != "cpu" && host::gpu_count() > 0;
  const bool has_fast_bf16 =
      host::services().has_fast_matmul({is_on_gpu ? DRAWBAR_CUDA : DRAWBAR_CPU, 0}, DRAWBAR_BF16) != 0;
  if (has_fast_bf16 && !overrides.has("fp16.enabled") && !overrides.has("precision.type")) {
    config.set("bf16.enabled", "true");
  }
  return config;
}

}  // namespace

void apply_overrides(Config& config, const std::vector<std::string>& overrides) {
  for (const std::string& item : overrides) {
    const size_t equals = item.find('=');
    if (equals == std::string::npos) {
      throw InputError("--set " + process::quote(item) +
                       " has no value; write KEY.PATH=VALUE, as in optimizer.params.lr=1e-4");
    }
    config.set(item.substr(0, equals), item.substr(equals + 1));
  }
}

Config complete_config(const Request& request, int ranks, const ModelSource& model) {
  Config config = request.config ? Config::load(*request.config) : built_in_config(request);
  apply_overrides(config, request.overrides);
  config.resolve_auto("scheduler.params.total_num_steps", std::to_string(request.steps));
  if (model.shape.experts > 0 && !config.has("moe.num_experts"))
    config.set("moe.num_experts", std::to_string(model.shape.experts));
  if (model.shape.experts == 0 && config.has("moe"))
    process::warn(config.document().origin_of("moe") + R"(: "moe" has no effect on this model; try --model small-moe)");
  if (!config.has("optimizer")) {
    process::note(config.document().name + " names no optimizer, so `train` uses " + default_optimizer);
    config.set("optimizer", default_optimizer);
  }
  if (!config.has("train_batch_size") && !config.has("train_micro_batch_size_per_gpu")) {
    const config::Json& accumulation = config.document().at("gradient_accumulation_steps");
    const bool is_usable = accumulation.is_number() && accumulation >= 1 && accumulation <= INT32_MAX;
    const int64_t unit = ranks * (is_usable ? accumulation.get<int64_t>() : 1);
    config.set("train_batch_size", std::to_string((model.usual_batch + unit - 1) / unit * unit));
  }
  return config;
}

}  // namespace drawbar::train
