#include <boost/algorithm/string/erase.hpp>
#include <boost/algorithm/string/predicate.hpp>

#include "drawbar/machine.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"
#include "train/request.hpp"

namespace drawbar::train {
namespace {

constexpr const char* rate_key = "optimizer.params.lr";
constexpr const char* default_optimizer = R"({"type": "AdamW", "params": {"betas": [0.9, 0.99], "weight_decay": 0.1}})";

// This is the default of Hugging Face's Trainer. A learning rate that suits fresh weights would wreck pretrained ones.
constexpr const char* fine_tuning_rate = "5e-5";

// Returns a key's value without checking it, since the engine gives a better error for a wrong one.
util::Json value_at(const Config& config, std::string_view key) { return util::Json::parse(config.json(key)); }

void apply_overrides(Config& config, const std::vector<std::string>& overrides) {
  for (const std::string& item : overrides) {
    const size_t equals = item.find('=');
    if (equals == std::string::npos) {
      throw InputError("--set " + util::quote(item) +
                       " has no value; write KEY.PATH=VALUE, as in optimizer.params.lr=1e-4");
    }
    config.set(item.substr(0, equals), item.substr(equals + 1));
  }
}

void set_default_optimizer(Config& config, const ModelSource* model) {
  config.set("optimizer", default_optimizer);
  if (model != nullptr && !model->weights.empty()) config.set(rate_key, "auto");
}

// Returns the default config. A block of it is left out if --set chooses another type for it.
Config built_in_config(const ConfigRequest& request, const ModelSource* model) {
  Config config = Config::parse("{}", "built-in config");
  Config overrides = config;
  apply_overrides(overrides, request.overrides);
  if (!overrides.has("sharding.type")) config.set("zero_optimization.stage", "2");
  if (!overrides.has("optimizer.type")) set_default_optimizer(config, model);
  if (!overrides.has("scheduler.type")) {
    config.set("scheduler", R"({"type": "WarmupCosineLR", "params": {"warmup_type": "linear", "cos_min_ratio": 0.1}})");
    config.set("scheduler.params.warmup_num_steps", "auto").set("scheduler.params.total_num_steps", "auto");
  }
  const bool is_on_gpu = value_at(overrides, "device") != "cpu" && gpu_count() > 0;
  const bool has_fast_bf16 = is_on_gpu || cpu_has_fast_bf16();
  if (has_fast_bf16 && !overrides.has("fp16.enabled") && !overrides.has("precision.type")) {
    config.set("bf16.enabled", "true");
  }
  return config;
}

// Returns the scheduler's key that overrides the optimizer's learning rate, if the config has one.
std::optional<std::string> overriding_rate_key(const Config& config) {
  for (const char* key : {"warmup_max_lr", "cycle_max_lr", "lr_range_test_min_lr"}) {
    if (std::string path = std::string("scheduler.params.") + key; config.has(path)) return path;
  }
  return std::nullopt;
}

// Sets the learning rate, and WarmupDecayLR's peak too, which would otherwise stay at its own default.
void set_rate(Config& config, const std::string& rate) {
  config.set(rate_key, rate);
  const util::Json scheduler = value_at(config, "scheduler.type");
  const std::string name = scheduler.is_string() ? boost::erase_all_copy(scheduler.get<std::string>(), "_") : "";
  if (boost::iequals(name, "WarmupDecayLR") && !overriding_rate_key(config))
    config.set("scheduler.params.warmup_max_lr", "auto");
}

void apply_flags(Config& config, const ConfigRequest& request) {
  if (request.batch) config.set("train_batch_size", std::to_string(*request.batch));
  if (request.micro_batch) config.set("train_micro_batch_size_per_gpu", std::to_string(*request.micro_batch));
  if (!request.learning_rate) return;
  if (const std::optional<std::string> path = overriding_rate_key(config)) {
    throw InputError(config.origin(*path) + ": " + util::quote(*path) +
                     " sets the rate, so --lr would do nothing; change that key with --set");
  }
  set_rate(config, util::Json(*request.learning_rate).dump());
}

void resolve_autos(Config& config, const ConfigRequest& request, bool announces) {
  for (const auto& [path, steps] : {std::pair{"scheduler.params.total_num_steps", request.steps},
                                    {"scheduler.params.warmup_num_steps", request.steps / 20}}) {
    if (announces && value_at(config, path) == "auto") {
      util::note(config.origin(path) + ": " + util::quote(path) + " is \"auto\", so it is " + std::to_string(steps) +
                 ", for --steps " + std::to_string(request.steps));
    }
    config.resolve_auto(path, std::to_string(steps));
  }
}

// Defaults to the model's usual batch, rounded up so that it divides evenly. --micro-batch alone only splits it into
// more micro-batches.
void choose_batch(Config& config, const ConfigRequest& request, int ranks, const ModelSource& model) {
  const util::Json accumulation = value_at(config, "gradient_accumulation_steps");
  const bool accumulates = accumulation.is_number() && accumulation >= 1 && accumulation <= INT32_MAX;
  const bool is_only_cut = request.micro_batch && !accumulates;
  if (config.has("train_batch_size") || (config.has("train_micro_batch_size_per_gpu") && !is_only_cut)) return;
  const int64_t unit = ranks * (accumulates ? accumulation.get<int64_t>() : request.micro_batch.value_or(1));
  config.set("train_batch_size", std::to_string((model.usual_batch + unit - 1) / unit * unit));
}

// The GPT takes only tokens, so it can hold fp32 tensors on a CPU that lacks its dtype. That saves the casts round each
// matmul, which are a fifth of a small model's step.
void choose_compute(Config& config) {
  const util::Json type = value_at(config, "precision.type");
  const auto is_enabled = [&](const char* key) { return value_at(config, key) == true; };
  const bool is_16_bit =
      type.is_null() ? is_enabled("bf16.enabled") || is_enabled("fp16.enabled") : type == "bf16" || type == "fp16";
  if (is_16_bit && !config.has("precision.params.compute")) config.set("precision.params.compute", "fastest");
}

void fit_to_model(Config& config, const ModelSource& model) {
  choose_compute(config);
  if (model.shape.experts > 0 && !config.has("moe.num_experts"))
    config.set("moe.num_experts", std::to_string(model.shape.experts));
  if (model.shape.experts == 0 && config.has("moe"))
    util::warn(config.origin("moe") + R"(: "moe" has no effect on this model; try --model small-moe)");
  if (!model.weights.empty() && value_at(config, rate_key) == "auto") {
    if (!overriding_rate_key(config))
      util::note(std::string("the weights are trained, so the rate is ") + fine_tuning_rate + "; --lr changes it");
    set_rate(config, fine_tuning_rate);
  }
}

Config completed(const ConfigRequest& request, int ranks, const ModelSource* model, bool announces_steps) {
  Config config = request.config ? Config::load(*request.config) : built_in_config(request, model);
  apply_overrides(config, request.overrides);
  if (model != nullptr && !config.has("optimizer")) {
    util::note(config.origin() + " names no optimizer, so `train` uses " + default_optimizer);
    set_default_optimizer(config, model);
  }
  apply_flags(config, request);
  resolve_autos(config, request, announces_steps);
  if (model == nullptr) return config;
  choose_batch(config, request, ranks, *model);
  fit_to_model(config, *model);
  return config;
}

}  // namespace

Config complete_config(const ConfigRequest& request, int ranks, const ModelSource* model) {
  return completed(request, ranks, model, request.config.has_value());
}

ResolvedConfig draft_config(const ConfigRequest& request, int ranks, const ModelSource& model) {
  return {completed(request, ranks, &model, false), ranks, request.is_strict};
}

}  // namespace drawbar::train
