#include "config/translate.hpp"

#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/predicate.hpp>

#include "config/hjson.hpp"
#include "config/mesh_keys.hpp"
#include "drawbar/util/log.hpp"
#include "os/environment.hpp"

namespace drawbar::config {
namespace {

using util::quote;

constexpr std::array stage_plugins{"ddp", "zero1", "zero2", "zero3"};

// What a {"type", "params"} block asks for, if the config has one.
std::optional<PluginRequest> typed_block(Reader& reader, const std::string& kind, bool needs_type) {
  const bool is_present = reader.block(kind);
  PluginRequest request{.kind = kind, .name = "", .key = kind + ".type", .params = kind + ".params"};
  reader.value(request.params);
  if (const auto type = reader.given<std::string>(request.key)) {
    request.name = boost::to_lower_copy(*type);
    return request;
  }
  if (is_present && needs_type && !reader.value(kind).empty() && reader.value(request.key).is_null()) {
    reader.error(kind, quote(kind) + " has no \"type\"; add one, from those that `drawbar plugins` lists");
  }
  return std::nullopt;
}

// The kind's own block wins over the plugin that DeepSpeed's `key` implies.
PluginRequest named_or_implied(Reader& reader, const std::string& kind, const std::string& implied,
                               const std::string& key) {
  const std::optional<PluginRequest> named = typed_block(reader, kind, false);
  if (!named) return {.kind = kind, .name = implied, .key = key, .params = kind + ".params"};
  if (named->name != implied && key != kind && !reader.document().at(key).is_null()) {
    reader.note(named->key, quote(named->key) + " overrides " + quote(key));
  }
  return *named;
}

// Marks a key of the params as one that the translation handles and the plugin never sees. Returns its path.
std::string own_param(PluginRequest& request, const std::string& key) {
  request.other_params.insert(key);
  return join_path(request.params, key);
}

// Handles the options of DeepSpeed's and torch's optimizers that no plugin has.
void read_foreign_optimizer_params(Reader& reader, PluginRequest& request) {
  if (const std::string path = own_param(request, "max_grad_norm"); !reader.value(path).is_null()) {
    reader.error(path, quote(path) + " is not supported; use the top-level \"gradient_clipping\"");
  }
  for (const char* key : {"amsgrad", "maximize"}) {
    const std::string path = own_param(request, key);
    if (reader.given<bool>(path) == true) reader.error(path, quote(path) + " is not supported; remove it");
  }
  for (const char* key : {"set_grad_none", "fp32_optimizer_states", "foreach", "fused", "capturable"}) {
    const std::string path = own_param(request, key);
    if (!reader.value(path).is_null()) reader.note(path, quote(path) + " has no effect here");
  }
}

// `what` is "optimizer" or "param". Read for every config, so that these keys are known whatever the plugins.
bool read_offload(Reader& reader, const std::string& what) {
  const std::string block = "zero_optimization.offload_" + what;
  const std::string old_key = what == "param" ? "zero_optimization.cpu_offload_param" : "zero_optimization.cpu_offload";
  const std::optional<bool> old_switch = reader.given<bool>(old_key);
  if (reader.block(block) && old_switch)
    reader.error(old_key, quote(old_key) + " is the old name of " + quote(block) + "; keep one");
  const auto device = reader.setting<std::string>(block + ".device");
  return old_switch.value_or(device != "none");
}

void select_adam(Reader& reader, PluginRequest& request, bool offloads) {
  const bool is_decoupled = reader.setting<bool>(own_param(request, "adam_w_mode")) || request.name == "adamw";
  if (reader.setting<bool>(own_param(request, "torch_adam"))) {
    request.name = is_decoupled ? "torch_adamw" : "torch_adam";
  } else {
    request.name = offloads ? "cpu_adam" : "fused_adam";
    request.forced["adam_w_mode"] = is_decoupled;
  }
}

bool is_decay_decoupled(Reader& reader, const PluginRequest& request) {
  if (request.name.starts_with("torch_")) return request.name == "torch_adamw";
  return request.forced.value("adam_w_mode", reader.value(request.params + ".adam_w_mode") != false);
}

// Without "lr", DeepSpeed's Muon has one default for matrices and another for the rest.
void imply_muon_rates(Reader& reader, PluginRequest& request) {
  request.tolerates_unknown_params = true;
  if (!reader.value(request.params + ".lr").is_null()) return;
  request.implied = {{"adam_lr", 3e-4}, {"lr", reader.value(request.params + ".muon_lr")}};
}

// torch writes its default as [null, 0.001], where null stands for fp32's epsilon.
void fill_adafactor_eps(Reader& reader, PluginRequest& request) {
  const Json& eps = reader.value(request.params + ".eps");
  if (eps.is_array() && eps.size() == 2 && eps[0].is_null() && eps[1].is_number() && eps[1] >= 0)
    request.forced["eps"] = {double{std::numeric_limits<float>::epsilon()}, eps[1]};
}

using Translation = std::pair<const char*, const char*>;
constexpr std::array scheduler_plugins{Translation{"WarmupLR", "warmup_lr"},
                                       Translation{"WarmupDecayLR", "warmup_decay_lr"},
                                       Translation{"WarmupCosineLR", "warmup_cosine_lr"},
                                       Translation{"LRRangeTest", "lr_range_test"},
                                       Translation{"OneCycle", "one_cycle"},
                                       Translation{"ConstantLR", "constant"},
                                       Translation{"StepLR", "step"},
                                       Translation{"CosineAnnealingLR", "cosine"},
                                       Translation{"LinearLR", "linear"}};

std::optional<std::string> scheduler_plugin_for(const std::string& type) {
  for (const auto& [name, plugin] : scheduler_plugins) {
    if (boost::iequals(name, type)) return plugin;
  }
  return std::nullopt;
}

bool is_among(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

// Reads a dtype under any of the names that DeepSpeed takes, and returns "fp32", "bf16" or "fp16".
std::optional<std::string> read_type_name(Reader& reader, const std::string& path) {
  static const std::map<std::string, std::string> names{{"fp32", "fp32"}, {"float32", "fp32"},  {"float", "fp32"},
                                                        {"bf16", "bf16"}, {"bfloat16", "bf16"}, {"bfp16", "bf16"},
                                                        {"fp16", "fp16"}, {"float16", "fp16"},  {"half", "fp16"}};
  const auto given = reader.given<std::string>(path);
  if (!given) return std::nullopt;
  const auto found = names.find(boost::to_lower_copy(given->substr(given->starts_with("torch.") ? 6 : 0)));
  if (found != names.end()) return found->second;
  reader.error(path, quote(path) + " is " + quote(*given) + "; write fp32, bf16 or fp16");
  return std::nullopt;
}

}  // namespace

bool is_deepspeed_name(const std::string& kind, const std::string& name) {
  if (kind == "curriculum") return name == "custom";
  return kind == "optimizer" ? is_among(name, {"adam", "adamw"}) : kind == "scheduler" && scheduler_plugin_for(name);
}

std::vector<std::string> type_names_of(const std::string& kind, const std::string& plugin) {
  std::vector<std::string> names{plugin};
  for (const auto& [name, meant] : scheduler_plugins) {
    if (kind == "scheduler" && plugin == meant) names.emplace_back(name);
  }
  if (kind != "optimizer") return names;
  if (plugin == "fused_adam") names.insert(names.end(), {"Adam", "AdamW"});
  for (const char* name :
       {"Lamb", "Lion", "SGD", "Adagrad", "Muon", "Adafactor", "AdamW8bit", "Prodigy", "ScheduleFreeAdamW", "SOAP"}) {
    if (boost::iequals(name, plugin)) names.emplace_back(name);
  }
  return names;
}

std::vector<PluginRequest> requests_with_aliases() {
  std::vector<PluginRequest> requests;
  for (const char* text : {"fp16: {enabled: true}, zero_optimization: {stage: 3}", "bf16: {enabled: true}",
                           "bfloat16: {enabled: true}, zero_optimization: {stage: 3, "
                           "stage3_param_persistence_threshold: 0, stage3_prefetch_bucket_size: 0}"}) {
    const Document document = parse_hjson(text, "");
    Reader reader(document);
    requests.insert(requests.end(), {requested_precision(reader, false), requested_sharding(reader, false)});
  }
  return requests;
}

std::optional<PluginRequest> requested_optimizer(Reader& reader) {
  const bool offloads = read_offload(reader, "optimizer");
  std::optional<PluginRequest> request = typed_block(reader, "optimizer", true);
  if (!request) return request;
  if (is_among(request->name, {"onebitadam", "onebitlamb", "zerooneadam"})) {
    reader.error(request->key, "Drawbar has no 1-bit optimizers; make " + quote(request->key) + " Adam or Lamb");
    return std::nullopt;
  }
  if (is_deepspeed_name(request->kind, request->name)) select_adam(reader, *request, offloads);
  const bool is_adam = is_among(request->name, {"fused_adam", "cpu_adam", "torch_adam", "torch_adamw"});
  if (is_adam) request->mode = is_decay_decoupled(reader, *request) ? "decoupled decay" : "L2 decay";
  if (is_adam || is_among(request->name, {"lamb", "lion", "sgd", "adagrad", "muon", "sparse_adam", "adafactor",
                                          "adamw8bit", "schedulefreeadamw"}))
    read_foreign_optimizer_params(reader, *request);
  if (request->name == "adafactor") fill_adafactor_eps(reader, *request);
  if (request->name == "muon") imply_muon_rates(reader, *request);
  return request;
}

std::optional<PluginRequest> requested_scheduler(Reader& reader) {
  std::optional<PluginRequest> request = typed_block(reader, "scheduler", true);
  if (!request) return request;
  if (request->name == "constantlr") request->implied = {{"factor", 1.0 / 3}, {"total_iters", 5}};
  request->name = scheduler_plugin_for(request->name).value_or(request->name);
  if (reader.document().at("scheduler.params.warmup_max_lr") == "auto") {
    request->implied["warmup_max_lr"] = reader.document().at("optimizer.params.lr");
  }
  // Muon's "betas" belong to its AdamW part, which DeepSpeed does not cycle.
  const Json& optimizer = reader.document().at("optimizer.type");
  if (request->name == "one_cycle" && optimizer.is_string() && boost::iequals(optimizer.get<std::string>(), "muon")) {
    request->forced["cycle_momentum"] = false;
  }
  return request;
}

PluginRequest requested_communication(Reader& reader, bool takes_nccl, bool is_python) {
  const os::Placement place = os::placement();
  std::string usual = place.local_size < place.size ? "mpi" : "shm";
  if (takes_nccl) usual = "nccl";
  if (is_python && usual != "shm") usual = "c10d";
  return named_or_implied(reader, "communication", usual, "communication");
}

PluginRequest requested_sharding(Reader& reader, bool has_optimizer_on_host) {
  const Json& zero = reader.value("zero_optimization");
  const bool is_old_switch = zero.is_boolean();
  if (!is_old_switch) reader.block("zero_optimization");
  const std::string key = is_old_switch ? "zero_optimization" : "zero_optimization.stage";
  const int64_t stage = zero == true ? 1 : reader.setting<int64_t>("zero_optimization.stage");
  PluginRequest request = named_or_implied(reader, "sharding", stage_plugins.at(static_cast<size_t>(stage)), key);
  request.aliases["bucket_size"] = "zero_optimization.reduce_bucket_size";
  const bool is_stage3 = request.name == stage_plugins.back();
  for (const std::string option : {"param_persistence_threshold", "prefetch_bucket_size"}) {
    const std::string usual = "zero_optimization.stage3_" + option;
    if (is_stage3) request.aliases[option] = reader.value(usual).is_null() ? "zero_optimization." + option : usual;
  }
  // Stages 0 and 1 send each gradient and weight once a step anyway.
  if (const int64_t size = read_shard_size(reader); size > 0 && !accumulates_locally(request.name))
    request.implied["shard_size"] = size;
  const bool offloads_weights = read_offload(reader, "param");
  if (offloads_weights && !is_stage3) reader.note("zero_optimization", "\"offload_param\" has no effect below stage 3");
  if (is_stage3) request.implied["offload_weights"] = offloads_weights;
  request.implied["offload"] = read_offload(reader, "optimizer") || has_optimizer_on_host;
  return request;
}

bool accumulates_locally(const std::string& sharding) {
  return sharding == stage_plugins[0] || sharding == stage_plugins[1];
}

PluginRequest requested_precision(Reader& reader, bool accumulates) {
  const std::string bf16 = reader.value("bf16").is_null() && !reader.value("bfloat16").is_null() ? "bfloat16" : "bf16";
  if (bf16 == "bf16" && !reader.value("bfloat16").is_null()) reader.note("bfloat16", R"("bf16" overrides "bfloat16")");
  reader.block(bf16);
  reader.block("fp16");
  const bool wants_bf16 = reader.setting<bool>(bf16 + ".enabled");
  const bool wants_fp16 = reader.setting<bool>("fp16.enabled");
  if (wants_bf16 && wants_fp16)
    reader.error("fp16.enabled", "both \"fp16\" and " + quote(bf16) + " are enabled; keep one");

  const char* half = wants_fp16 ? "fp16" : "bf16";
  PluginRequest request = named_or_implied(reader, "precision", wants_bf16 || wants_fp16 ? half : "fp32",
                                           (wants_fp16 ? "fp16" : bf16) + ".enabled");
  const auto block_option = [&](const std::string& plugin, const std::string& block, const char* option) {
    reader.value(join_path(block, option));
    if (request.name == plugin) request.aliases[option] = join_path(block, option);
  };
  block_option("bf16", bf16, "check_grad_overflow");
  for (const char* option : {"loss_scale", "initial_scale_power", "loss_scale_window", "hysteresis",
                             "consecutive_hysteresis", "min_loss_scale"}) {
    block_option("fp16", "fp16", option);
  }

  reader.block("data_types");
  // Each addition would round a 16-bit sum. The fp32 precision counts too, since it leaves 16-bit parameters as they
  // are.
  if (accumulates && (request.name == "bf16" || request.name == "fp16" || request.name == "fp32"))
    request.implied["accumulation"] = "fp32";
  if (const auto type = read_type_name(reader, "data_types.grad_accum_dtype")) request.implied["accumulation"] = *type;
  if (const auto type = read_type_name(reader, "communication_data_type")) request.implied["reduction"] = *type;
  if (const auto type = read_type_name(reader, "data_types.param_dtype"); type && *type != request.name) {
    reader.error("data_types.param_dtype", "\"data_types.param_dtype\" is " + *type + " but the precision is " +
                                               request.name + "; remove the key, or enable that precision");
  }
  return request;
}

std::optional<PluginRequest> requested_curriculum(const std::string& path, const std::string& type) {
  const std::string name = boost::to_lower_copy(type);
  if (is_deepspeed_name("curriculum", name)) return std::nullopt;
  // Config templates often give a schedule the keys of all three of DeepSpeed's, so unknown ones are tolerated.
  const bool is_deepspeeds = is_among(name, {"fixed_linear", "fixed_root", "fixed_discrete"});
  return PluginRequest{.kind = "curriculum",
                       .name = name,
                       .key = path + ".schedule_type",
                       .params = path + ".schedule_config",
                       .tolerates_unknown_params = is_deepspeeds};
}

PluginRequest requested_layer(const std::string& name) {
  if (name != "moe") return {.kind = "layer", .name = name, .key = "layer", .params = "layer"};
  return {.kind = "layer",
          .name = name,
          .key = name,
          .params = name,
          .other_params = {"use_tutel", "hidden_size", "enable_expert_tensor_parallelism"}};
}

std::optional<PluginRequest> requested_moe(Reader& reader) {
  return reader.value("moe").is_null() ? std::nullopt : std::optional(requested_layer("moe"));
}

std::optional<std::string> requested_autocast(Reader& reader, bool is_on_gpu) {
  reader.block("torch_autocast");
  const std::string path = "torch_autocast.dtype";
  std::string type = read_type_name(reader, path).value_or(is_on_gpu ? "fp16" : "bf16");
  if (!reader.setting<bool>("torch_autocast.enabled")) return std::nullopt;
  if (type == "fp32") reader.error(path, quote(path) + " is fp32; write bf16 or fp16, or switch the block off");
  return type;
}

void scale_loss_for_autocast(PluginRequest& precision, const std::optional<std::string>& autocast) {
  if (autocast != "fp16" || precision.name != "fp32") return;
  precision.name = "fp16";
  precision.implied["fp32_weights"] = true;
}

bool requests_buffer_cast(Reader& reader, const PluginRequest& precision) {
  const std::string path = "data_types.buffer_dtype";
  const std::string type = read_type_name(reader, path).value_or("fp32");
  if (type == "fp32" || precision.name == "fp32") return false;
  if (type != precision.name) reader.error(path, quote(path) + " is " + type + "; write fp32 or " + precision.name);
  return true;
}

void add_deepspeed_switches(Reader& reader, Json& resolved) {
  for (const std::string what : {"optimizer", "param"}) {
    if (read_offload(reader, what)) resolved["zero_optimization"]["offload_" + what].emplace("device", "cpu");
  }
  const auto* stage = std::ranges::find(stage_plugins, resolved["sharding"]["type"].get<std::string>());
  if (stage != stage_plugins.end()) resolved["zero_optimization"]["stage"] = stage - stage_plugins.begin();
  const bool has_fp32_weights = resolved["precision"]["params"].value("fp32_weights", false);
  for (const char* half : {"bf16", "fp16"})
    resolved[half]["enabled"] = resolved["precision"]["type"] == half && !has_fp32_weights;
}

}  // namespace drawbar::config
