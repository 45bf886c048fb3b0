#include "config/python_keys.hpp"

#include <boost/algorithm/string/case_conv.hpp>

#include "drawbar/plugins.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::config {
namespace {

using util::quote;
using ClassNames = std::initializer_list<std::string_view>;

// Adam, AdamW and Muon are missing, since those names mean DeepSpeed's own optimizers.
const ClassNames torch_optimizers{"ASGD",  "Adadelta", "Adafactor", "Adagrad", "Adamax",    "NAdam",
                                  "RAdam", "RMSprop",  "Rprop",     "SGD",     "SparseAdam"};
const ClassNames torch_schedulers{"ConstantLR",  "CosineAnnealingLR", "CosineAnnealingWarmRestarts",
                                  "CyclicLR",    "ExponentialLR",     "LinearLR",
                                  "MultiStepLR", "OneCycleLR",        "PolynomialLR",
                                  "StepLR",      "ReduceLROnPlateau"};

// Options of those classes that the plugins of the same names lack.
const ClassNames torch_only_options{"maximize", "differentiable", "last_epoch"};

// A single name counts as a list of one.
Json read_names(Reader& reader, const std::string& path, const char* example) {
  const Json& given = reader.value(path);
  if (given.is_string()) return Json::array({given});
  if (given.is_null() || (given.is_array() && std::ranges::all_of(given, &Json::is_string))) return given;
  reader.error(path, quote(path) + " is " + show(given) + "; write " + example);
  return {};
}

void read_wandb(Reader& reader, Settings& settings, Json& resolved) {
  reader.block("wandb");
  Json wandb = {{"enabled", true}, {"project", reader.setting<std::string>("wandb.project")}};
  for (const std::string key : {"group", "team"}) {
    if (const auto value = reader.given<std::string>("wandb." + key)) wandb[key] = *value;
  }
  if (!reader.setting<bool>("wandb.enabled")) return;
  resolved["wandb"] = wandb;
  settings.wandb_origin = reader.document().origin_of("wandb");
}

void read_zero3_keys(Reader& reader, Json& resolved) {
  const std::string leaves = "zero_optimization.leaf_module";
  reader.block(leaves);
  for (const char* key : {"classes", "names", "name_suffixes"}) {
    if (Json names = read_names(reader, join_path(leaves, key), "a list of names"); !names.empty())
      resolved["zero_optimization"]["leaf_module"][key] = std::move(names);
  }
  if (const auto tokens = reader.given<int64_t>("zero_optimization.planned_tokens"))
    resolved["zero_optimization"]["planned_tokens"] = *tokens;
  if (reader.setting<bool>("zero_optimization.enable_sanity_checks"))
    resolved["zero_optimization"]["enable_sanity_checks"] = true;
  for (const std::string key : {"stage3_gather_16bit_weights_on_model_save", "gather_16bit_weights_on_model_save",
                                "stage3_gather_fp16_weights_on_model_save"}) {
    if (reader.given<bool>("zero_optimization." + key, nullptr) == true)
      resolved["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = true;
  }
}

void read_tag_validation(Reader& reader, Json& resolved) {
  const std::string path = "checkpoint.tag_validation";
  const std::string choice = boost::to_lower_copy(reader.setting<std::string>(path));
  if (choice != "ignore" && choice != "warn" && choice != "fail")
    reader.error(path, quote(path) + " is " + quote(choice) + "; write Ignore, Warn or Fail");
  if (choice != "warn") resolved["checkpoint"]["tag_validation"] = choice;
}

bool has_plugin(const plugins::Search& search, const std::string& kind, const std::string& type) {
  if (is_deepspeed_name(kind, type)) return true;
  const std::string file_name = plugin_file_name(kind, boost::to_lower_copy(type));
  const auto is_it = [&](const std::filesystem::path& file) { return file.filename() == file_name; };
  return std::ranges::any_of(search.files(), is_it);
}

}  // namespace

void add_python_key(Reader& reader, const std::string& path, Settings& settings) {
  settings.python_keys.push_back(reader.document().origin_of(path) + ": " + quote(path) +
                                 " works only in Python; elsewhere, remove it");
}

void read_python_keys(Reader& reader, const std::optional<std::string>& autocast, Settings& settings, Json& resolved) {
  if (autocast) {
    resolved["torch_autocast"] = {{"enabled", true}, {"dtype", *autocast}};
    add_python_key(reader, "torch_autocast", settings);
  }
  const std::string kept = "data_types.keep_in_fp32_modules";
  if (const Json patterns = read_names(reader, kept, "\"auto\" or a list of name patterns"); !patterns.is_null()) {
    resolved["data_types"]["keep_in_fp32_modules"] = patterns;
    if (!patterns.empty()) add_python_key(reader, kept, settings);
  }
  if (reader.setting<bool>("fp16.auto_cast")) resolved["fp16"]["auto_cast"] = true;
  read_wandb(reader, settings, resolved);
  read_zero3_keys(reader, resolved);
  read_tag_validation(reader, resolved);
}

bool read_installed_class(Reader& reader, const plugins::Search& search, Settings& settings, Json& resolved) {
  const Json& type = reader.document().at("optimizer.type");
  const std::string name = type.is_string() ? boost::to_lower_copy(type.get<std::string>()) : "";
  const std::optional<std::string> reference = search.class_named(name);
  if (!reference || is_deepspeed_name("optimizer", name)) return false;
  reader.block("optimizer");
  reader.value("optimizer.type");
  if (const auto choice = choose_class(reader, *reference))
    resolved["optimizer"] = {{"type", name}, {"params", to_json(*choice).at("params")}};
  settings.python_keys.push_back(reader.document().origin_of("optimizer.type") + ": the optimizer " + show(type) +
                                 " is the class " + *reference + ", which works only in Python");
  return true;
}

bool read_torch_class(Reader& reader, const plugins::Search& search, const std::string& kind, Settings& settings,
                      Json& resolved) {
  const Json& type = reader.document().at(kind + ".type");
  const Json& params = reader.document().at(kind + ".params");
  if (!type.is_string() || (!params.is_null() && !params.is_object())) return false;
  if (std::ranges::count(kind == "optimizer" ? torch_optimizers : torch_schedulers, type.get<std::string>()) == 0)
    return false;
  const auto is_used = [&](std::string_view key) { return params.contains(key) && params[std::string(key)] != false; };
  if (has_plugin(search, kind, type) && std::ranges::none_of(torch_only_options, is_used)) return false;

  reader.block(kind);
  resolved[kind] = {{"type", reader.value(kind + ".type")}, {"params", Json::object()}};
  for (const auto& [key, value] : reader.value(kind + ".params").items()) {
    if (!reader.value(kind + ".params." + key).is_null()) resolved[kind]["params"][key] = value;
  }
  settings.python_keys.push_back(
      reader.document().origin_of(kind + ".type") + ": the " + kind + " " + show(type) +
      " is torch's class, which works only in Python; elsewhere, name a plugin, and its folder in \"plugin_paths\"");
  return true;
}

}  // namespace drawbar::config
