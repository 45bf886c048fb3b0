#include "config/settings.hpp"

#include <numeric>

#include "base/access.hpp"
#include "config/curriculum_keys.hpp"
#include "config/hjson.hpp"
#include "config/mesh_keys.hpp"
#include "config/python_keys.hpp"
#include "config/translate.hpp"
#include "config/unsupported_keys.hpp"
#include "drawbar/machine.hpp"
#include "drawbar/util/log.hpp"
#include "host/optimizer.hpp"
#include "os/environment.hpp"

namespace drawbar::config {
namespace {

constexpr const char* global_key = "train_batch_size";
constexpr const char* micro_key = "train_micro_batch_size_per_gpu";
constexpr const char* accumulation_key = "gradient_accumulation_steps";

// The micro-batch size if the config leaves the batch to "auto" and the program gives none.
constexpr int64_t automatic_micro_batch = 8;

constexpr int64_t largest_batch = 16777216;

Batch read_batch(Reader& reader, const Settings& settings) {
  const int ranks = settings.ranks / settings.ranks_per_sample;
  const size_t errors_before = reader.diagnostics().errors.size();
  const auto global = reader.given<int64_t>(global_key);
  auto micro = reader.given<int64_t>(micro_key);
  const auto accumulation = reader.given<int64_t>(accumulation_key);
  if (reader.diagnostics().errors.size() > errors_before) return {};
  if (!global && !micro) {
    if (reader.document().at(global_key) != "auto" && reader.document().at(micro_key) != "auto") {
      reader.error(global_key,
                   std::string("no batch size is given; add \"") + global_key + "\" or \"" + micro_key + "\"");
      return {};
    }
    micro = automatic_micro_batch;
  }

  const int64_t given = micro.value_or(1) * accumulation.value_or(1);
  if (given > largest_batch / ranks) {
    reader.error(micro_key, std::string("the global batch is over the limit of ") + std::to_string(largest_batch) +
                                "; lower \"" + micro_key + "\" or \"" + accumulation_key + "\"");
    return {};
  }
  const int64_t unit = given * ranks;
  if (!global) return {unit, micro.value_or(1), accumulation.value_or(1)};
  const bool has_both = micro && accumulation;
  if (has_both ? *global == unit : *global % unit == 0) {
    const int64_t left = *global / unit;
    return {*global, micro.value_or(left), accumulation.value_or(micro ? left : 1)};
  }

  std::string product = std::to_string(ranks) + (ranks == 1 ? " rank" : " ranks");
  if (settings.ranks_per_sample > 1) product += " (each with others that share its samples)";
  if (micro) product += std::string(" x ") + micro_key + " " + std::to_string(*micro);
  if (accumulation) product += std::string(" x ") + accumulation_key + " " + std::to_string(*accumulation);
  const int64_t above = ((*global / unit) + 1) * unit;
  const std::string nearest = (above > unit ? std::to_string(above - unit) + " or " : "") + std::to_string(above);
  reader.error(global_key, std::string("\"") + global_key + "\" is " + std::to_string(*global) + ", which is not " +
                               (has_both ? "" : "a multiple of ") + product + "; make it " +
                               (has_both ? std::to_string(unit) + ", or leave one of the three out" : nearest));
  return {};
}

// Relative folders start from the config file's own.
std::vector<std::filesystem::path> read_plugin_paths(Reader& reader) {
  const Json& given = reader.value("plugin_paths");
  std::vector<std::filesystem::path> folders;
  for (const Json& folder : given.is_object() ? Json::array({given}) : given) {
    if (!folder.is_string() || folder.get_ref<const std::string&>().empty()) {
      reader.error("plugin_paths", "\"plugin_paths\" holds " + show(folder) + "; write a list of folders");
      continue;
    }
    folders.push_back(
        std::filesystem::absolute(reader.document().folder / folder.get<std::string>()).lexically_normal());
    if (std::error_code ignored; !std::filesystem::is_directory(folders.back(), ignored)) {
      reader.warn("plugin_paths", "\"plugin_paths\": there is no folder " + util::quote(folders.back().string()));
    }
  }
  return folders;
}

bool variable_asks_for_cpu() { return os::variable("DS_ACCELERATOR") == "cpu"; }

std::optional<std::string> read_gpu_request(Reader& reader) {
  const auto device = reader.setting<std::string>("device");
  const bool prefers_cpu = gpu_count() == 0 || variable_asks_for_cpu();
  if (device == "cpu" || (device == "auto" && prefers_cpu)) return std::nullopt;
  return reader.document().origin_of("device") + ": the device is \"cuda\"";
}

std::vector<Monitor> read_monitors(Reader& reader, Json& resolved) {
  std::vector<Monitor> monitors;
  for (const std::string block : {"tensorboard", "csv_monitor"}) {
    reader.block(block);
    const auto folder = reader.setting<std::string>(block + ".output_path");
    const auto job = reader.setting<std::string>(block + ".job_name");
    if (!reader.setting<bool>(block + ".enabled")) continue;
    monitors.push_back({block, std::filesystem::path(folder) / job, reader.document().origin_of(block)});
    resolved[block] = {{"enabled", true}, {"output_path", folder}, {"job_name", job}};
  }
  return monitors;
}

// DeepSpeed treats the limit as a Python number, so true means 1 and false means off.
double read_clipping(Reader& reader) {
  const Json& given = reader.value("gradient_clipping");
  if (given.is_boolean()) return given == true ? 1 : 0;
  return std::max(0.0, reader.setting<double>("gradient_clipping"));
}

// transformers writes "never" as infinity.
int64_t read_steps_per_print(Reader& reader) {
  return reader.value("steps_per_print") == "Infinity" ? 0 : reader.setting<int64_t>("steps_per_print");
}

// Reads the keys that are plain values.
Json read_plain_keys(Reader& reader, Settings& settings) {
  settings.batch = read_batch(reader, settings);
  settings.gpu_request = read_gpu_request(reader);
  settings.gradient_clipping = read_clipping(reader);
  settings.sums_over_ranks = reader.given<std::string>("gradient_allreduce_op") == "sum";
  settings.is_accumulation_managed = reader.setting<bool>("managed_gradient_accumulation");
  settings.requires_all_gradients = !reader.setting<bool>("zero_optimization.ignore_unused_parameters");
  settings.drops_last_batch = reader.setting<bool>("dataloader_drop_last");
  settings.has_sparse_gradients = reader.setting<bool>("sparse_gradients");
  settings.recomputes =
      reader.block("activation_checkpointing") && reader.setting<bool>("activation_checkpointing.enabled");
  settings.prints_breakdown = reader.setting<bool>("wall_clock_breakdown");
  settings.steps_per_print = read_steps_per_print(reader);
  settings.saving.is_node_local =
      reader.block("checkpoint") && reader.setting<bool>("checkpoint.use_node_local_storage");
  settings.saving.is_decoupled =
      reader.block("checkpoint.writer") && reader.setting<bool>("checkpoint.writer.decoupled");

  Json json = {{global_key, settings.batch.global},
               {micro_key, settings.batch.micro},
               {accumulation_key, settings.batch.accumulation},
               {"device", settings.gpu_request ? "cuda" : "cpu"},
               {"gradient_clipping", settings.gradient_clipping},
               {"gradient_allreduce_op", settings.sums_over_ranks ? "sum" : "mean"},
               {"dataloader_drop_last", settings.drops_last_batch},
               {"fused_layers", reader.setting<bool>("fused_layers")},
               {"sparse_gradients", settings.has_sparse_gradients},
               {"activation_checkpointing", {{"enabled", settings.recomputes}}}};
  if (!settings.is_accumulation_managed) json["managed_gradient_accumulation"] = false;
  if (settings.requires_all_gradients) json["zero_optimization"]["ignore_unused_parameters"] = false;
  if (settings.prints_breakdown) json["wall_clock_breakdown"] = true;
  if (settings.steps_per_print > 0) json["steps_per_print"] = settings.steps_per_print;
  if (settings.saving.is_node_local) json["checkpoint"]["use_node_local_storage"] = true;
  if (settings.saving.is_decoupled) json["checkpoint"]["writer"]["decoupled"] = true;
  return json;
}

// Clients give a reference model the trained one's config without its optimizer, and the scheduler may hold "auto".
bool wants_scheduler(Reader& reader, const Program& program) {
  const bool has_optimizer = program.has_own_optimizer || !reader.document().at("optimizer.type").is_null();
  if (!program.has_own_scheduler && (has_optimizer || !program.is_python)) return true;
  if (!reader.value("scheduler").is_null() && program.has_own_scheduler)
    reader.note("scheduler", "the program's own scheduler takes the place of the config's");
  return false;
}

// Python applies the keys that C++ refuses.
void report_keys_of_other_front(Reader& reader, const Program& program, Settings& settings) {
  if (program.is_python) settings.python_keys.clear();
  std::ranges::copy(settings.python_keys, std::back_inserter(reader.diagnostics().notes));
}

bool read_optimizer_class(Reader& reader, const plugins::Search& search, Settings& settings, Json& resolved) {
  return read_installed_class(reader, search, settings, resolved) ||
         read_torch_class(reader, search, "optimizer", settings, resolved);
}

void refuse_typed_groups(Reader& reader, const std::vector<NamedGroup>& groups) {
  if (std::ranges::all_of(groups, &std::string::empty, &NamedGroup::type)) return;
  reader.error("optimizer.groups", R"(a group of "optimizer.groups" has a "type", but the program's own optimizer or )"
                                   R"(a Python class updates all parameters; remove that "type", or use a plugin)");
}

std::optional<NvmePath> read_nvme(Reader& reader, const std::string& what, Json& resolved) {
  std::optional<NvmePath> path = read_nvme_path(reader, what);
  const std::string block = "zero_optimization.offload_" + what;
  const util::Json::json_pointer sharding("/sharding/type");
  const bool is_used = what == "optimizer" || resolved.value(sharding, "") == "zero3";
  if (!path && is_used && reader.setting<std::string>(block + ".device") == "nvme") {
    reader.error(block + ".device", util::quote(block) + R"( has the device "nvme" but no "nvme_path"; )" +
                                        R"(add a folder on that disk, or make the device "cpu")");
  }
  if (!path) return path;
  resolved["zero_optimization"]["offload_" + what] = {{"device", "nvme"}, {"nvme_path", path->folder}};
  resolved["aio"] = {{"block_size", path->block_size}, {"queue_depth", path->queue_depth}};
  return path;
}

std::optional<host::Choice> read_moe(Reader& reader, const plugins::Search& search, int ranks) {
  const std::optional<PluginRequest> request = requested_moe(reader);
  std::optional<host::Choice> choice = request ? choose(reader, search, *request) : std::nullopt;
  if (!choice) return choice;
  const Json params = to_json(*choice)["params"];
  if (const auto fault = expert_split_fault(params.value("ep_size", 1), params.value("num_experts", 0), ranks))
    reader.error("moe.ep_size", *fault);
  return choice;
}

// Returns only the options that the config sets, since defaults would override the program's own options.
Json given_options(const Config& config, const host::Choice& choice, const std::string& block) {
  Json params = to_json(choice)["params"];
  for (const host::Option& option : choice.options) {
    if (!config.has(join_path(block, option.name))) params.erase(option.name);
  }
  return params;
}

// Warnings and notes are left to `resolve`, which sees the same keys.
void report_errors(Reader& reader) {
  Diagnostics{.errors = reader.diagnostics().errors, .warnings = {}, .notes = {}}.report();
}

Json parse_params(const std::string& params, const std::string& owner) {
  return params.empty() ? Json::object() : parse_hjson(params, owner).root;
}

// A read that the other ranks never serve should fail long before a stalled collective does.
void read_patience(Settings& settings) {
  const host::Option* timeout = host::find_option(settings.communication.options, "timeout_s");
  if (timeout != nullptr && timeout->is_set) {
    settings.patience_seconds = timeout->number / 20;
    settings.saving.timeout_seconds = timeout->number;
  }
}

}  // namespace

Settings resolve(const Config& config, int ranks, bool strict, const Program& program) {
  Reader reader(Access::document_of(config));
  Settings settings;
  settings.ranks = ranks;
  settings.has_chosen_gpu = program.is_python && !variable_asks_for_cpu();
  Json mesh = Json::object();
  read_mesh(reader, settings, mesh);
  Json json = read_plain_keys(reader, settings);
  json.update(mesh);
  const std::vector<std::filesystem::path> plugin_paths = read_plugin_paths(reader);
  json["plugin_paths"] = plugin_paths;
  settings.monitors = read_monitors(reader, json);

  const plugins::Search search(plugin_paths);
  const auto chosen = [&](const std::optional<PluginRequest>& request) {
    const auto choice = request ? choose(reader, search, *request) : std::nullopt;
    if (choice) json[choice->plugin.kind()] = to_json(*choice);
    return choice;
  };
  const bool is_class = read_optimizer_class(reader, search, settings, json);
  if (!is_class) settings.optimizer = chosen(requested_optimizer(reader));
  std::vector<NamedGroup> named_groups = read_named_groups(reader);
  if (!named_groups.empty()) json["optimizer"]["groups"] = reader.value("optimizer.groups");
  // Python adds these groups to an optimizer of torch's, before the engine sees it.
  if (is_class || (program.is_python && program.has_own_optimizer)) {
    refuse_typed_groups(reader, named_groups);
    named_groups.clear();
  }
  if (wants_scheduler(reader, program) && !read_torch_class(reader, search, "scheduler", settings, json))
    settings.schedule = chosen(requested_scheduler(reader));
  if (!program.is_python) settings.scheduler = settings.schedule;
  // A config for GPUs may be checked where there are none.
  const bool takes_nccl = settings.gpu_request && (gpu_count() == 0 || has_own_gpu());
  if (settings.gpu_request && !takes_nccl && reader.document().at("communication.type").is_null())
    reader.note("", R"(ranks share a GPU, so they go without NCCL; if they do not, set "communication.type")");
  settings.communication =
      chosen(requested_communication(reader, takes_nccl, program.is_python)).value_or(host::Choice());
  const bool is_on_host =
      settings.gpu_request && settings.optimizer && !host::updates_on_gpu(settings.optimizer->plugin);
  settings.sharding = chosen(requested_sharding(reader, is_on_host)).value_or(host::Choice());
  settings.optimizer_nvme = read_nvme(reader, "optimizer", json);
  settings.weight_nvme = read_nvme(reader, "param", json);
  PluginRequest precision =
      requested_precision(reader, settings.batch.accumulation > 1 || !settings.is_accumulation_managed);
  const std::optional<std::string> autocast = requested_autocast(reader, settings.gpu_request.has_value());
  if (autocast && (precision.name == "bf16" || precision.name == "fp16") && precision.name != *autocast)
    reader.error("torch_autocast.dtype", "\"torch_autocast\" computes in " + *autocast + ", but the weights are in " +
                                             precision.name + "; give both one dtype");
  scale_loss_for_autocast(precision, autocast);
  settings.precision = chosen(precision).value_or(host::Choice());
  settings.casts_buffers = requests_buffer_cast(reader, precision);
  if (settings.casts_buffers) json["data_types"]["buffer_dtype"] = precision.name;
  read_python_keys(reader, autocast, settings, json);

  settings.moe = read_moe(reader, search, ranks);
  if (settings.moe) json["moe"] = given_options(config, *settings.moe, "moe");
  settings.curricula = read_curricula(reader, search, json);

  report_keys_of_other_front(reader, program, settings);
  report_unsupported_keys(reader);
  reader.finish();
  reader.diagnostics().report(strict);
  settings.accumulates_locally = accumulates_locally(settings.sharding.plugin.name());
  read_patience(settings);
  for (const NamedGroup& group : named_groups)
    settings.named_groups.emplace_back(group,
                                       resolve_group_optimizer(config, group.type, group.params.dump(), group.origin));
  add_deepspeed_switches(reader, json);
  settings.json = json.dump(2, ' ', false, Json::error_handler_t::replace);
  return settings;
}

host::Choice resolve_host_transport() {
  const Config config = Config::parse("{}", "the ranks' first contact");
  Reader reader(Access::document_of(config));
  const std::optional<host::Choice> choice = choose(reader, plugins::Search(), requested_communication(reader, false));
  report_errors(reader);
  return choice.value();
}

std::string summarize(const Settings& settings, const std::string& optimizers) {
  return (settings.gpu_request ? "device cuda, optimizer " : "optimizer ") + optimizers +
         (settings.schedule ? ", scheduler " + settings.schedule->label() : "") + ", sharding " +
         settings.sharding.label() + (settings.optimizer_nvme || settings.weight_nvme ? " with NVMe" : "") +
         ", communication " + settings.communication.label() + ", precision " + settings.precision.label();
}

host::Choice resolve_group_optimizer(const Config& config, const std::string& type, const std::string& params,
                                     const std::string& group) {
  Document document = Access::document_of(config);
  if (!type.empty()) document.set("optimizer", {{"type", type}}, group);
  const Json changes = parse_params(params, group);
  for (const auto& [key, value] : changes.items()) document.set("optimizer.params." + key, value, group);

  Reader reader(document);
  const std::optional<PluginRequest> request =
      document.at("optimizer.type").is_null() ? std::nullopt : requested_optimizer(reader);
  const auto choice = request ? choose(reader, plugins::Search(read_plugin_paths(reader)), *request) : std::nullopt;
  report_errors(reader);
  if (!choice) {
    throw InputError(document.name + ": there is no optimizer for " + group +
                     "; add a block such as \"optimizer\": {\"type\": \"AdamW\"}");
  }
  return *choice;
}

host::Choice resolve_layer(const Config& config, const std::string& name, const std::string& params) {
  const PluginRequest request = requested_layer(name);
  const std::string origin = "the options of the layer " + util::quote(name);
  Document document = Access::document_of(config);
  if (request.params != name || !config.has(name)) document.set(request.params, Json::object(), origin);
  const Json defaults = parse_params(params, origin);
  for (const auto& [key, value] : defaults.items()) {
    const std::string path = join_path(request.params, key);
    if (document.at(path).is_null() || document.at(path) == "auto") document.set(path, value, origin);
  }
  Reader reader(document);
  const std::optional<host::Choice> choice = choose(reader, plugins::Search(read_plugin_paths(reader)), request);
  report_errors(reader);
  return choice.value();
}

std::optional<std::string> expert_split_fault(int64_t ep_size, int64_t experts, int ranks) {
  const int64_t common = std::gcd(experts, int64_t{ranks});
  if (common % ep_size == 0) return std::nullopt;
  std::vector<std::string> fitting;
  for (int64_t size = 1; size <= common; ++size) {
    if (common % size == 0) fitting.push_back(std::to_string(size));
  }
  return "\"ep_size\" is " + std::to_string(ep_size) + ", but it must divide " +
         (experts > 0 ? "both the " + std::to_string(experts) + " experts and " : "") + "the " + std::to_string(ranks) +
         (ranks == 1 ? " rank; " : " ranks; ") + (common == 1 ? "use " : "use one of ") + util::listed(fitting);
}

}  // namespace drawbar::config
