#include "config/unsupported_keys.hpp"

#include <boost/algorithm/string/join.hpp>
#include <sstream>

#include "drawbar/util/log.hpp"

namespace drawbar::config {
namespace {

using util::quote;

// Keys, separated by spaces, of one block.
struct Keys {
  std::string_view block;
  std::string_view names;
};

constexpr std::array tuning_keys{
    Keys{"",
         "prescale_gradients gradient_predivide_factor aio compile "
         "graph_harvesting allgather_size zero_allow_untested_optimizer zero_force_ds_cpu_optimizer disable_allgather "
         "vocabulary_size log_level timers seq_parallel_communication_data_type "
         "use_data_before_expert_parallelism sparse_attention"},
    Keys{"optimizer", "legacy_fusion"},
    Keys{"tensor_parallel", "tp tp_overlap_comm dtype keep_module_on_host preset_model partition_config"},
    Keys{"expert_parallel", "preset_model use_grouped_mm"},
    Keys{"data_efficiency.data_sampling", "num_workers pin_memory"},
    Keys{"data_efficiency.data_sampling.curriculum_learning", "data_cluster_path"},
    Keys{"moe", "use_tutel hidden_size"},
    Keys{"zero_optimization.offload_optimizer",
         "nvme_path buffer_count pin_memory pipeline_read pipeline_write fast_init super_offload ratio "
         "cpuadam_cores_perc"},
    Keys{"zero_optimization.offload_param", "nvme_path buffer_count buffer_size max_in_cpu pin_memory"},
    Keys{"activation_checkpointing",
         "partition_activations cpu_checkpointing contiguous_memory_optimization number_checkpoints "
         "synchronize_checkpoint_boundary profile"},
    Keys{"checkpoint", "load_universal parallel_write checkpoint_serialization"},
    Keys{"checkpoint.writer", "type io_buffer_size io_buffer_double io_multiplier show_statistics data_parallel"},
    Keys{"torch_autocast", "lower_precision_safe_modules"},
    Keys{"bf16", "immediate_grad_update"},
    Keys{"bfloat16", "immediate_grad_update"},
    Keys{"zero_optimization",
         "contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions "
         "allgather_bucket_size overlap_comm round_robin_gradients "
         "mics_hierarchical_params_gather "
         "cpu_offload_use_pin_memory sub_group_size memory_efficient_linear override_module_apply "
         "save_muon_momentum_buffer_in_memory load_from_fp32_weights elastic_checkpoint "
         "pipeline_loading_checkpoint "
         "log_trace_cache_warnings"},
};

// Each of these keys may also be written with "stage3_" in front.
constexpr std::string_view stage3_tuning_keys =
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters "
    "max_reuse_distance module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential";

constexpr Keys output_keys{"",
                           "memory_breakdown dump_state comms_logger flops_profiler "
                           "comet nebula datastates_ckpt autotuning hybrid_engine weight_quantization"};

constexpr std::array result_keys{
    Keys{"",
         "amp quantization progressive_layer_drop compression_training "
         "quantize_training elasticity pipeline "
         "data_parallel_size"},
    Keys{"compile", "deepcompile"},
    Keys{"moe", "enable_expert_tensor_parallelism"},
    Keys{"data_efficiency.data_routing", "random_ltd"},
    Keys{"data_efficiency.data_sampling", "dynamic_batching"},
    Keys{"fp16", "fp16_master_weights_and_grads"},
    Keys{"bf16", "bf16_master_weights_and_grads bf16_optimizer_states"},
    Keys{"bfloat16", "bf16_master_weights_and_grads bf16_optimizer_states"},
    Keys{"zero_optimization",
         "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param "
         "zenflow legacy_stage1"},
};

std::vector<std::string> paths_of(const Keys& keys, const std::string& prefix = "") {
  std::vector<std::string> paths;
  std::istringstream names{std::string(keys.names)};
  for (std::string name; names >> name;) paths.push_back(join_path(keys.block, prefix + name));
  return paths;
}

bool is_true(const Json& value) {
  return !value.is_null() && value != false && value != 0 && value != "false" && value != "auto";
}

bool is_more_than_one(const Json& size) { return is_true(size) && size != 1; }

// A block's own "enabled" decides, or else any of those within it. The result is empty if it has none.
std::optional<bool> switch_of(const Json& block) {
  if (block.contains("enabled")) return is_true(block["enabled"]);
  std::optional<bool> found;
  for (const Json& child : block) {
    if (child.is_object()) found = std::max(found, switch_of(child));
  }
  return found;
}

// As in DeepSpeed, most blocks ask for nothing until they are enabled.
bool is_switched_on(Reader& reader, const std::string& path) {
  const Json& value = reader.value(path);
  if (!value.is_object()) return path.ends_with("_size") ? is_more_than_one(value) : is_true(value);
  if (path == "pipeline") return is_more_than_one(value.value("stages", Json()));
  const bool needs_no_switch = path.ends_with("zenflow") || path.ends_with("quantization");
  return switch_of(value).value_or(needs_no_switch && std::ranges::any_of(value, std::not_fn(&Json::empty)));
}

template <class Blocks>
std::vector<std::string> paths_in(const Blocks& blocks) {
  std::vector<std::string> paths;
  for (const Keys& keys : blocks) std::ranges::copy(paths_of(keys), std::back_inserter(paths));
  return paths;
}

void note_tuning_keys(Reader& reader) {
  std::vector<std::string> present = unsupported_keys().tuning;
  std::erase_if(present,
                [&](const std::string& path) { return reader.is_known(path) || reader.value(path).is_null(); });
  if (!present.empty()) reader.note("", "these tune DeepSpeed and have no effect here: " + boost::join(present, ", "));
}

}  // namespace

UnsupportedKeys unsupported_keys() {
  UnsupportedKeys keys{paths_in(tuning_keys), paths_of(output_keys), paths_in(result_keys)};
  for (const char* prefix : {"", "stage3_"})
    std::ranges::copy(paths_of({"zero_optimization", stage3_tuning_keys}, prefix), std::back_inserter(keys.tuning));
  return keys;
}

void report_unsupported_keys(Reader& reader) {
  note_tuning_keys(reader);
  for (const std::string& path : paths_of(output_keys)) {
    if (is_switched_on(reader, path)) reader.warn(path, quote(path) + " is not built, so it gives no output");
  }
  const auto refuse = [&](const std::string& path, const char* fix) {
    reader.error(path, quote(path) + " would change the result, and Drawbar does not have it; " + fix);
  };
  for (const std::string& path : paths_in(result_keys)) {
    if (is_switched_on(reader, path)) refuse(path, "remove it or switch it off");
  }
}

}  // namespace drawbar::config
