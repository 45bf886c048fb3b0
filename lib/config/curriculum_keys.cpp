#include "config/curriculum_keys.hpp"

#include <boost/algorithm/string/case_conv.hpp>

#include "config/translate.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::config {
namespace {

using util::quote;

// Reads the keys of one block, none of which has a default.
class Block {
 public:
  Block(Reader& reader, std::string path, Json& resolved)
      : reader_(&reader), path_(std::move(path)), resolved_(&resolved) {}

  std::string text(const char* key, const char* example) const {
    return required(key, reader_->given<std::string>(join_path(path_, key)), example);
  }

  Curriculum curriculum(const std::string& name, const plugins::Search& search) const {
    Curriculum read{name, reader_->document().origin_of(path_)};
    const size_t errors_before = reader_->diagnostics().errors.size();
    read.lowest = required("min_difficulty", reader_->given<int64_t>(path_ + ".min_difficulty"), "8");
    read.highest = required("max_difficulty", reader_->given<int64_t>(path_ + ".max_difficulty"), "1024");
    if (reader_->diagnostics().errors.size() == errors_before && read.lowest > read.highest) {
      reader_->error(path_ + ".min_difficulty", quote(path_ + ".min_difficulty") + " is " +
                                                    std::to_string(read.lowest) + ", above the maximum of " +
                                                    std::to_string(read.highest) + "; lower it");
    }
    const bool is_length =
        name.starts_with("seqlen") && reader_->document().at(path_ + ".clustering_type") != "schedule_based";
    if (reader_->diagnostics().errors.size() == errors_before && is_length && read.lowest < 1)
      reader_->error(path_ + ".min_difficulty",
                     quote(path_ + ".min_difficulty") + " is a sequence length; make it 1 or more");
    reader_->value(path_ + ".schedule_config");
    const std::string type = text("schedule_type", "\"fixed_linear\"");
    if (const auto request = requested_curriculum(path_, type); request && reader_->value(request->key).is_string())
      read.schedule = choose(*reader_, search, *request);
    (*resolved_)["schedule_type"] = boost::to_lower_copy(type);
    if (read.schedule) (*resolved_)["schedule_config"] = to_json(*read.schedule)["params"];
    return read;
  }

  // Accepts these keys without requiring them, so that they are not reported as unknown.
  void allow(std::initializer_list<const char*> keys) const {
    for (const char* key : keys) reader_->value(join_path(path_, key));
  }

 private:
  template <class Value>
  Value required(const char* key, const std::optional<Value>& value, const char* example) const {
    const std::string path = join_path(path_, key);
    if (reader_->value(path).is_null())
      reader_->error(path, quote(path) + " is missing; add it, with a value such as " + example);
    return ((*resolved_)[key] = value.value_or(Value())).template get<Value>();
  }

  Reader* reader_;
  std::string path_;
  Json* resolved_;
};

// A block that is switched off may hold anything.
bool is_enabled(Reader& reader, const std::string& path) {
  if (!reader.value(path).is_object()) return reader.block(path);
  return reader.setting<bool>(path + ".enabled") && reader.block(path);
}

std::optional<Curriculum> read_by_step(Reader& reader, const plugins::Search& search, Json& resolved) {
  const std::string path = "curriculum_learning";
  if (!is_enabled(reader, path)) return std::nullopt;
  resolved[path]["enabled"] = true;
  const Block block(reader, path, resolved[path]);
  return block.curriculum(block.text("curriculum_type", "\"seqlen\""), search);
}

Curriculum read_metric(Reader& reader, const plugins::Search& search, const std::string& metrics,
                       const std::string& name, Json& resolved) {
  const std::string path = join_path(metrics, name);
  reader.block(path);
  const Block block(reader, path, resolved[name]);
  Curriculum read = block.curriculum(name, search);
  const bool is_percentile = block.text("difficulty_type", "\"value\"") == "percentile";
  block.allow({"index_to_sample_path", "index_to_metric_path"});
  if (block.text("clustering_type", "\"schedule_based\"") != "schedule_based") return read;
  constexpr const char* example = "a path that `drawbar analyze` prints";
  read.index_to_sample = block.text("index_to_sample_path", example);
  if (!is_percentile) read.index_to_metric = block.text("index_to_metric_path", example);
  if (is_percentile && read.highest < 1)
    reader.error(path + ".max_difficulty",
                 quote(path + ".max_difficulty") + " stands for all samples; make it 1 or more, such as 100");
  return read;
}

void read_by_batch(Reader& reader, const plugins::Search& search, Json& resolved, Curricula& curricula) {
  const std::string top = "data_efficiency";
  const std::string sampling = top + ".data_sampling";
  const std::string path = sampling + ".curriculum_learning";
  for (const std::string& block : {top, sampling, top + ".data_routing"}) reader.block(block);
  reader.given<bool>(top + ".data_routing.enabled");
  curricula.seed = static_cast<uint64_t>(reader.setting<int64_t>(top + ".seed"));
  curricula.epochs = reader.setting<int64_t>(sampling + ".num_epochs");
  const bool is_on = is_enabled(reader, path);
  for (const std::string& outer : {top + ".enabled", sampling + ".enabled"}) {
    if (reader.given<bool>(outer) == false && is_on)
      reader.warn(outer, quote(outer) + " is false, but as in DeepSpeed only " + quote(path + ".enabled") +
                             " counts; switch that off");
  }
  if (!is_on) return;

  const std::string metrics = path + ".curriculum_metrics";
  if (!reader.block(metrics) || reader.value(metrics).empty())
    return reader.error(metrics, quote(metrics) + " names no metric; add one, or switch the curriculum off");
  Json own = Json::object();
  for (const auto& [name, block] : reader.value(metrics).items()) {
    if (name.empty() || name.find('.') != std::string::npos || (curricula.by_step && curricula.by_step->name == name)) {
      reader.error(metrics, "the metric " + quote(name) +
                                " needs another name: one without a dot, that no other curriculum has");
    } else {
      curricula.by_batch.push_back(read_metric(reader, search, metrics, name, own));
    }
  }
  const Json learning{{"enabled", true}, {"curriculum_metrics", own}};
  resolved[top] = {
      {"enabled", true},
      {"seed", curricula.seed},
      {"data_sampling", {{"enabled", true}, {"num_epochs", curricula.epochs}, {"curriculum_learning", learning}}}};
}

}  // namespace

Curricula read_curricula(Reader& reader, const plugins::Search& search, Json& resolved) {
  Curricula curricula;
  curricula.by_step = read_by_step(reader, search, resolved);
  read_by_batch(reader, search, resolved, curricula);
  return curricula;
}

}  // namespace drawbar::config
