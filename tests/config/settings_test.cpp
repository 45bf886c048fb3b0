#include "config/settings.hpp"

#include <nlohmann/json.hpp>

#include "config/choice.hpp"
#include "support/check.hpp"

namespace drawbar::test::settings_test {
namespace {

using Json = nlohmann::json;

Config with_batch(const std::string& members) {
  return Config::parse("{\"train_batch_size\": 8,\n" + members + "}", "c.json");
}
Json resolved(const std::string& members) { return Json::parse(config::resolve(with_batch(members), 1).json); }

std::string refusal(const Config& config, int ranks = 1) {
  return message_of<InputError>([&] { config::resolve(config, ranks, true); });
}

Config triple(int global, int micro, int accumulation) {
  Config config = Config::parse("{}", "c.json");
  if (global != 0) config.set("train_batch_size", std::to_string(global));
  if (micro != 0) config.set("train_micro_batch_size_per_gpu", std::to_string(micro));
  if (accumulation != 0) config.set("gradient_accumulation_steps", std::to_string(accumulation));
  return config;
}

TEST_CASE("any two of the global batch, micro-batch and accumulation steps give the third") {
  const auto derived = [](int global, int micro, int accumulation) {
    const config::Batch batch = config::resolve(triple(global, micro, accumulation), 2).batch;
    return std::array{batch.global, batch.micro, batch.accumulation};
  };
  using Triple = std::array<int64_t, 3>;
  CHECK(derived(24, 4, 3) == Triple{24, 4, 3});
  CHECK(derived(24, 4, 0) == Triple{24, 4, 3});
  CHECK(derived(24, 0, 3) == Triple{24, 4, 3});
  CHECK(derived(0, 4, 3) == Triple{24, 4, 3});
  CHECK(derived(24, 0, 0) == Triple{24, 12, 1});
  CHECK(derived(0, 4, 0) == Triple{8, 4, 1});
}

TEST_CASE("inconsistent batch sizes are refused with values that would work") {
  CHECK(refusal(triple(25, 4, 0), 2) == has("make it 24 or 32"));
  CHECK(refusal(triple(48, 4, 3), 2) == has("make it 24, or leave one of the three out"));
  CHECK(refusal(triple(2, 0, 0), 3) == has("not a multiple of 3 ranks; make it 3"));
  CHECK(refusal(triple(0, 0, 3)) == has("no batch size is given"));
  CHECK(refusal(triple(-4, 0, 0)) == has("\"train_batch_size\" is -4; write a whole number in [1,"));
  CHECK(refusal(triple(0, 1 << 24, 1 << 24), 256) == has("over the limit"));
}

TEST_CASE("DeepSpeed's keys choose the plugins") {
  CHECK(resolved("")["sharding"]["type"] == "ddp");
  CHECK(resolved("")["precision"]["type"] == "fp32");
  CHECK(resolved("")["communication"]["type"] == "shm");
  CHECK(resolved("")["gradient_clipping"] == 1.0);
  CHECK(resolved("zero_optimization: true")["sharding"]["type"] == "zero1");
  CHECK(resolved("zero_optimization: {stage: 2, reduce_bucket_size: 5e4}")["sharding"] ==
        Json{{"type", "zero2"}, {"params", {{"bucket_size", 50000}, {"offload", false}, {"shard_size", 0}}}});
  CHECK(resolved("zero_optimization: {stage: 2}, sharding: {type: 'ddp'}")["sharding"]["type"] == "ddp");
  CHECK(resolved("bfloat16: {enabled: true}")["precision"]["type"] == "bf16");
  CHECK(resolved("bf16: {enabled: true}, data_types: {grad_accum_dtype: 'torch.float32'}")["precision"]["params"]
                                                                                          ["accumulation"] == "fp32");
  CHECK(resolved("optimizer: {type: 'aDaM'}")["optimizer"]["type"] == "fused_adam");
  CHECK(resolved("optimizer: {type: 'Muon'}, scheduler: {type: 'OneCycle', params: {cycle_min_lr: 1, cycle_max_lr: 2}}")
            ["scheduler"]["params"]["cycle_momentum"] == false);
  CHECK(resolved("scheduler: {type: 'ConstantLR'}")["scheduler"]["params"]["total_iters"] == 5);
}

TEST_CASE("a resolved config has no warnings and resolves to itself") {
  const std::string once = config::resolve(with_batch(R"(
      bf16: {enabled: true, check_grad_overflow: false}, zero_optimization: {stage: 1, overlap_comm: true}, steps_per_print: 5
      optimizer: {type: "Adam", params: {adam_w_mode: false, lr: 0.5}}
      scheduler: {type: "WarmupLR", params: {warmup_max_lr: [1, 2]}})"),
                                           2)
                               .json;
  CHECK(config::resolve(Config::parse(once), 2, true).json == once);
  CHECK(Json::parse(once)["optimizer"]["params"]["adam_w_mode"] == false);
  CHECK(Json::parse(once)["precision"]["params"]["check_grad_overflow"] == false);
}

TEST_CASE("a misspelt or misplaced key is named, with the right one") {
  CHECK(refusal(with_batch("gradient_cliping: 1")) ==
        R"(c.json:2: unknown key "gradient_cliping"; did you mean "gradient_clipping"?)");
  CHECK(refusal(with_batch("optimizer: {type: 'Adam', eps: 1}")) == has("did you mean \"optimizer.params.eps\"?"));
  CHECK(refusal(with_batch("optimizer: {type: 'Adam', params: {weight_decy: 1}}")) ==
        has("did you mean \"weight_decay\"?"));
  CHECK(refusal(with_batch("'bf16.enabled': true")) == has("write nested blocks"));
  CHECK(resolved("gradient_cliping: 3")["gradient_clipping"] == 1.0);
}

TEST_CASE("an auto value is resolved when the config is loaded, or else reported by its key") {
  Config config = with_batch(R"(gradient_clipping: "auto", bf16: {enabled: "auto"}
      optimizer: {type: "AdamW", params: {lr: 0.25, betas: "auto"}}
      scheduler: {type: "WarmupDecayLR", params: {total_num_steps: "auto", warmup_max_lr: "auto"}})");
  CHECK(refusal(config) ==
        has("c.json:4: \"scheduler.params.total_num_steps\" is \"auto\", but the program gives no value"));
  config.resolve_auto("scheduler.params.total_num_steps", "70").resolve_auto("optimizer.params.lr", "9");
  const Json json = Json::parse(config::resolve(config, 1, true).json);
  CHECK(json["scheduler"]["params"]["total_num_steps"] == 70);
  CHECK(json["scheduler"]["params"]["warmup_max_lr"] == 0.25);
  CHECK(json["optimizer"]["params"]["betas"] == Json{0.9, 0.999});
  CHECK(json["precision"]["type"] == "fp32");
}

TEST_CASE("a config template's unfilled placeholders are all reported together") {
  const std::string message = refusal(Config::parse(R"({"train_batch_size": BATCH_SIZE,
      "steps_per_print": {{ interval }}, "prescale_gradients": PRESCALE_GRAD,
      "zero_optimization": {"stage": "${STAGE}"}})",
                                                    "c.json"));
  CHECK(message == has(R"(c.json:1: "train_batch_size" holds the unfilled placeholder "BATCH_SIZE"; put a whole)"));
  CHECK(message == has(R"(c.json:2: "steps_per_print" holds the unfilled placeholder "{{ interval }}")"));
  CHECK(message == has(R"(c.json:2: "prescale_gradients" holds the unfilled placeholder "PRESCALE_GRAD")"));
  CHECK(message == has(R"(c.json:3: "zero_optimization.stage" holds the unfilled placeholder "${STAGE}")"));
  CHECK(refusal(with_batch("'$schema': 'x.json', tensorboard: {job_name: 'MY_RUN'}")) == "nothing was thrown");
}

TEST_CASE("moe is the only layer plugin that takes options from the config") {
  const Config config = with_batch("layer: {mode: 'max'}, moe: {k: 2}");
  const auto params_of = [&](const char* layer, const char* params) {
    return config::to_json(config::resolve_layer(config, layer, params))["params"];
  };
  CHECK(params_of("embedding_bag_1d", "{mode: 'sum', embedding_dim: 4}")["mode"] == "sum");
  CHECK(params_of("moe", "{k: 1, num_experts: 4}")["k"] == 2);
}

TEST_CASE("a boolean key may be in quotes, or a 0 or 1") {
  const auto resolved = [](const std::string& text) { return config::resolve(with_batch(text), 1).json; };
  CHECK(resolved(R"(bf16: {enabled: "True"}, fp16: {enabled: 0})") == resolved("bf16: {enabled: true}"));
  CHECK(resolved(R"(bf16: {enabled: "false"}, fp16: {enabled: 1})") == resolved("fp16: {enabled: true}"));
}

TEST_CASE("all wrong values of a config are reported together, each with its line") {
  const std::string message = refusal(with_batch(R"(bf16: {enabled: "off"}
      zero_optimization: {stage: 1.5}
      optimizer: {type: "Adam", params: {betas: [0.9, 1], amsgrad: true}}
      scheduler: 7)"));
  CHECK(message == has(R"(c.json:2: "bf16.enabled" is "off"; write true or false)"));
  CHECK(message == has(R"(c.json:3: "zero_optimization.stage" is 1.5; write a whole number in [0, 3])"));
  CHECK(message == has("c.json:4: \"optimizer.params.betas\" is [0.9,1]; write a list of two numbers in [0, 1)"));
  CHECK(message == has("\"optimizer.params.amsgrad\" is not supported"));
  CHECK(message == has("c.json:5: \"scheduler\" is 7; write a block"));
}

TEST_CASE("an unsupported DeepSpeed feature is an error only if it is switched on") {
  CHECK(refusal(with_batch("amp: {enabled: true}")) == has("\"amp\" would change the result"));
  CHECK(refusal(with_batch("amp: {enabled: false, opt_level: 'O2'}")) == "nothing was thrown");
  CHECK(refusal(with_batch("fp16: {enabled: true}, bf16: {enabled: true}")) == has("keep one"));
}

TEST_CASE("an unsupported feature's block that asks for nothing counts as off") {
  for (const char* block :
       {"tensor_parallel: {autotp_size: 1}", "tensor_parallel: {autotp_size: 0, tp_overlap_comm: false}",
        "expert_parallel: {autoep_size: 1}", "pipeline: {stages: 1, seed_layers: true}", "amp: {opt_level: 'O1'}",
        "sequence_parallel_size: 0", "compile: {deepcompile: false}", "quantization: {torchao: {}}",
        "quantization: {subchannel: {enabled: false}}", "elasticity: {enabled: false, inner: {enabled: true}}",
        "torch_autocast: {enabled: false, dtype: 'float16'}", "wandb: {project: 'mine'}"}) {
    CAPTURE(std::string(block));
    CHECK(refusal(with_batch(block)) == "nothing was thrown");
    CHECK(resolved(block) == resolved(""));
  }
  for (const char* block :
       {"pipeline: {stages: 2}", "compile: {deepcompile: true}", "quantization: {subchannel: {nvfp4: {}}}",
        "quantization: {torchao: {fp8: {enabled: true}}}", "zero_optimization: {zenflow: {topk_ratio: 0.1}}"}) {
    CAPTURE(std::string(block));
    CHECK(refusal(with_batch(block)) == has("would change the result"));
  }
}

TEST_CASE("a gradient_clipping of true is 1, and false turns clipping off") {
  CHECK(resolved("gradient_clipping: true")["gradient_clipping"] == 1);
  CHECK(resolved("gradient_clipping: false")["gradient_clipping"] == 0);
}

TEST_CASE("autocast to fp16 scales the loss of fp32 weights, also when the resolved config is read again") {
  const Json once = resolved("torch_autocast: {enabled: true, dtype: 'float16'}");
  CHECK(once["precision"]["type"] == "fp16");
  CHECK(once["precision"]["params"]["fp32_weights"] == true);
  CHECK(once["fp16"]["enabled"] == false);
  CHECK(Json::parse(config::resolve(Config::parse(once.dump(), "again"), 1, true).json) == once);
  CHECK(resolved("torch_autocast: {enabled: true, dtype: 'bfloat16'}")["precision"]["type"] == "fp32");
  CHECK(refusal(with_batch("data_types: {keep_in_fp32_modules: [3]}")) == has("or a list of name patterns"));
}

TEST_CASE("config overrides take JSON or bare text, and leave the original config alone") {
  const Config original = with_batch("optimizer: {type: 'Adam'}");
  Config changed = original;
  changed.set("optimizer.params.betas", "[0.5, 0.6]").set("sharding.type", "zero1");
  CHECK(Json::parse(config::resolve(changed, 1).json)["optimizer"]["params"]["betas"] == Json{0.5, 0.6});
  CHECK(changed.has("sharding.type"));
  CHECK_FALSE(original.has("sharding.type"));
  CHECK(message_of<InputError>([&] { changed.set("train_batch_size.x", "1"); }) == has("has no key \"x\""));
  CHECK(message_of<InputError>([&] { changed.set("a..b", "1"); }) == has("is no key path"));
}

}  // namespace
}  // namespace drawbar::test::settings_test
