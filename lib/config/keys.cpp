#include "config/keys.hpp"

#include <algorithm>
#include <array>
#include <string>

#include "drawbar/error.hpp"

namespace drawbar::config {
namespace {

constexpr int32_t integer_type = DRAWBAR_OPTION_INTEGER;
constexpr int32_t number_type = DRAWBAR_OPTION_NUMBER;
constexpr int32_t bool_type = DRAWBAR_OPTION_BOOL;
constexpr int32_t text_type = DRAWBAR_OPTION_TEXT;
constexpr const char* unset = "null";
constexpr const char* required = nullptr;
constexpr const char* any = nullptr;

// Batch sizes are bounded, since they are multiplied with each other and with step numbers.
constexpr const char* batch_range = "[1, 16777216]";

constexpr drawbar_option key(const char* path, int32_t type, const char* usual, const char* range, const char* help) {
  return {sizeof(drawbar_option), path, type, usual, range, help};
}

#define METRIC "data_efficiency.data_sampling.curriculum_learning.curriculum_metrics.*."
constexpr std::array key_table{
    key("train_batch_size", integer_type, unset, batch_range,
        "samples in a step: the product of the next two and the ranks"),
    key("train_micro_batch_size_per_gpu", integer_type, unset, batch_range,
        "samples that a rank takes at once; 8 if both are \"auto\""),
    key("gradient_accumulation_steps", integer_type, unset, batch_range, "micro-batches in a step"),
    key("gradient_clipping", number_type, "1.0", any, "limit on the global L2 norm; 0 is off, and true is 1"),
    key("gradient_allreduce_op", text_type, "\"mean\"", "mean|sum", "how gradients are combined over the ranks"),
    key("sparse_gradients", bool_type, "false", any, "the gradients of embeddings travel as rows and values"),
    key("fused_layers", bool_type, "true", any, "in Python, run the layers that Drawbar knows in faster forms"),
    key("torch_autocast.enabled", bool_type, "false", any, "in Python, the forward runs under torch.autocast"),
    key("torch_autocast.dtype", text_type, unset, any,
        "bf16, or fp16 with a loss scale; unset, fp16 on GPUs and else bf16"),
    key("dataloader_drop_last", bool_type, "false", any, "drop an epoch's short last batch instead of filling it"),
    key("managed_gradient_accumulation", bool_type, "true", any, "if false, every call of step ends a step"),
    key("activation_checkpointing.enabled", bool_type, "false", any, "units run again in backward"),
    key("device", text_type, "\"auto\"", "auto|cpu|cuda",
        "auto takes GPUs if there are any, unless DS_ACCELERATOR is cpu"),
    key("optimizer.type", text_type, unset, any, "Adam, AdamW, a plugin's name, or in Python a class of torch.optim"),
    key("optimizer.params.torch_adam", bool_type, "false", any, "Adam and AdamW are LibTorch's own"),
    key("optimizer.params.adam_w_mode", bool_type, "true", any, "Adam's decay is decoupled"),
    key("optimizer.params.amsgrad", bool_type, "false", any, "true is refused"),
    key("optimizer.params.maximize", bool_type, "false", any, "true is refused, except by torch's classes"),
    key("scheduler.type", text_type, unset, any, "DeepSpeed's or torch's name for it, or a plugin's"),
    key("sharding.type", text_type, unset, any, "a plugin, in place of the stage"),
    key("precision.type", text_type, unset, any, "a plugin, in place of fp16 or bf16"),
    key("communication.type", text_type, unset, any, "a plugin; else nccl on GPUs, mpi across hosts, or shm"),
    key("zero_optimization.stage", integer_type, "0", "[0, 3]",
        "the plugins ddp, zero1, zero2 and zero3; in Python, \"auto\" takes the fastest that fits"),
    key("zero_optimization.planned_tokens", integer_type, "1024", "[1, 16777216]",
        "the longest sample that the stage \"auto\" leaves room for"),
    key("zero_optimization.zero_hpz_partition_size", integer_type, "1", "[0, 1048576]",
        "hybrid sharding: weights and gradients are sharded within groups of this many ranks"),
    key("zero_optimization.mics_shard_size", integer_type, "-1", "[-1, 1048576]", "the same"),
    key("sequence_parallel_size", integer_type, "1", "[0, 1048576]", "in Python, ranks that share out each sequence"),
    key("tensor_parallel.autotp_size", integer_type, "1", "[0, 1048576]",
        "in Python, ranks that share out each layer, by the model's tp_plan"),
    key("expert_parallel.enabled", bool_type, "false", any, "in Python, spread the experts of transformers' models"),
    key("expert_parallel.autoep_size", integer_type, "1", "[0, 1048576]", "ranks that share out the experts"),
    key("zero_optimization.offload_optimizer.device", text_type, "\"none\"", "none|cpu|nvme",
        "keep the optimizer's state on the host, and take cpu_adam; with nvme, in a file"),
    key("zero_optimization.offload_optimizer.nvme_path", text_type, "\"\"", any, "the folder for that file"),
    key("zero_optimization.offload_param.device", text_type, "\"none\"", "none|cpu|nvme",
        "at stage 3, keep the shards of the weights on the host, or in a file"),
    key("zero_optimization.offload_param.nvme_path", text_type, "\"\"", any, "the folder for their file"),
    key("aio.block_size", integer_type, "1048576", any,
        "bytes in a request to that disk, kept within 64 KiB to 64 MiB"),
    key("aio.queue_depth", integer_type, "8", any, "requests at once, kept within 1 to 64"),
    key("zero_optimization.cpu_offload", bool_type, unset, any, "the old form of offload_optimizer"),
    key("zero_optimization.cpu_offload_param", bool_type, unset, any, "the old form of offload_param"),
    key("zero_optimization.ignore_unused_parameters", bool_type, "true", any,
        "if false, a parameter that gets no gradient is an error"),
    key("zero_optimization.stage3_gather_16bit_weights_on_model_save", bool_type, "false", any,
        "at stage 3, Trainer and Accelerate save the whole model only if this is true"),
    key("zero_optimization.enable_sanity_checks", bool_type, "false", any,
        "in Python, a change within GatheredParameters needs a modifier_rank"),
    key("checkpoint.tag_validation", text_type, "\"warn\"", any,
        "in Python, Ignore, Warn or Fail if the ranks give different tags"),
    key("checkpoint.use_node_local_storage", bool_type, "false", any,
        "the hosts need not share a folder, and each gets a whole checkpoint"),
    key("checkpoint.writer.decoupled", bool_type, "false", any,
        "a save copies the state, and writes it while the training goes on"),
    key("fp16.enabled", bool_type, "false", any, "train in fp16, with a loss scale"),
    key("fp16.auto_cast", bool_type, "false", any, "in Python, the engine casts the model's floating inputs"),
    key("bf16.enabled", bool_type, "false", any, "train in bf16"),
    key("bfloat16.enabled", bool_type, "false", any, "the old name of bf16"),
    key("data_types.grad_accum_dtype", text_type, unset, any, "fp32, bf16 or fp16: the type of summed gradients"),
    key("communication_data_type", text_type, unset, any, "the same for gradients that are sent"),
    key("data_types.param_dtype", text_type, unset, any, "must be the precision's type"),
    key("data_types.buffer_dtype", text_type, unset, any,
        "the 16-bit type casts floating buffers too, except running statistics"),
    key("steps_per_print", integer_type, "0", "[0, inf)", "steps between log lines; 0 is never"),
    key("wall_clock_breakdown", bool_type, "false", any, "print where the time goes"),
    key("tensorboard.enabled", bool_type, "false", any, "write event files for TensorBoard"),
    key("tensorboard.output_path", text_type, "\"\"", any, "a folder, from the working directory"),
    key("tensorboard.job_name", text_type, "\"DeepSpeedJobName\"", any, "the folder within that"),
    key("csv_monitor.enabled", bool_type, "false", any, "write a CSV file for each figure"),
    key("csv_monitor.output_path", text_type, "\"\"", any, "a folder, from the working directory"),
    key("csv_monitor.job_name", text_type, "\"DeepSpeedJobName\"", any, "the folder within that"),
    key("wandb.enabled", bool_type, "false", any, "in Python, log to Weights & Biases"),
    key("wandb.project", text_type, "\"deepspeed\"", any, "the run's project"),
    key("wandb.group", text_type, unset, any, "the run's group"),
    key("wandb.team", text_type, unset, any, "the run's entity"),
    key("curriculum_learning.enabled", bool_type, "false", any, "follow a difficulty that moves with the steps"),
    key("curriculum_learning.curriculum_type", text_type, required, any, "its name, such as seqlen"),
    key("curriculum_learning.min_difficulty", integer_type, required, any, "the first difficulty"),
    key("curriculum_learning.max_difficulty", integer_type, required, any, "the last difficulty"),
    key("curriculum_learning.schedule_type", text_type, required, any,
        "custom, or a curriculum plugin whose options are in schedule_config"),
    key("data_efficiency.enabled", bool_type, unset, any, "as in DeepSpeed, only the innermost switch counts"),
    key("data_efficiency.seed", integer_type, "1234", "[0, inf)", "added to the loader's seed"),
    key("data_efficiency.data_routing.enabled", bool_type, unset, any, "has no effect by itself"),
    key("data_efficiency.data_sampling.enabled", bool_type, unset, any, "has no effect by itself"),
    key("data_efficiency.data_sampling.num_epochs", integer_type, "1000", "[1, inf)", "in one pass over the loader"),
    key("data_efficiency.data_sampling.curriculum_learning.enabled", bool_type, "false", any,
        "draw batches by difficulty"),
    key(METRIC "min_difficulty", integer_type, required, any, "the first difficulty"),
    key(METRIC "max_difficulty", integer_type, required, any, "the last difficulty"),
    key(METRIC "schedule_type", text_type, required, any, "as in curriculum_learning"),
    key(METRIC "difficulty_type", text_type, required, "value|percentile", "what a difficulty is compared with"),
    key(METRIC "clustering_type", text_type, required, "schedule_based|single_cluster",
        "the first decides which samples are drawn"),
    key(METRIC "index_to_sample_path", text_type, unset, any, "from drawbar analyze, for schedule_based"),
    key(METRIC "index_to_metric_path", text_type, unset, any, "the same, unless it is a percentile"),
};
#undef METRIC

bool matches(std::string_view pattern, std::string_view path) {
  const size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == path;
  return path.starts_with(pattern.substr(0, star)) && path.ends_with(pattern.substr(star + 1));
}

}  // namespace

std::span<const drawbar_option> declared_keys() { return key_table; }

const drawbar_option& declared_key(std::string_view path) {
  const auto* found =
      std::ranges::find_if(key_table, [&](const drawbar_option& one) { return matches(one.name, path); });
  if (found == key_table.end()) throw Error("the key " + std::string(path) + " is not declared");
  return *found;
}

}  // namespace drawbar::config
