// Maps DeepSpeed's keys to plugins. It is the one place that knows the ZeRO stages and which plugin is the default.
#pragma once

#include "config/choice.hpp"

namespace drawbar::config {

// Whether a "type" of this name is translated, so that no plugin can be reached by it.
bool is_deepspeed_name(const std::string& kind, const std::string& name);

// The values of "type" that lead to a plugin when nothing else is said, its own name first.
std::vector<std::string> type_names_of(const std::string& kind, const std::string& plugin);

// Requests whose aliases, taken together, are all the keys that stand for an option of a plugin.
std::vector<PluginRequest> requests_with_aliases();

std::optional<PluginRequest> requested_optimizer(Reader& reader);
std::optional<PluginRequest> requested_scheduler(Reader& reader);

// Python leaves GPUs and several hosts to torch.distributed, which the program has set up already.
PluginRequest requested_communication(Reader& reader, bool takes_nccl, bool is_python = false);
PluginRequest requested_sharding(Reader& reader, bool has_optimizer_on_host);
PluginRequest requested_precision(Reader& reader, int64_t micro_batches);

// The "schedule_type" of the block at `path`. Nothing if the program is to give a function.
std::optional<PluginRequest> requested_curriculum(const std::string& path, const std::string& type);

// A layer's options stand in the block `params`. Only "moe" is a block of the config; the others are the program's.
PluginRequest requested_layer(const std::string& name);
std::optional<PluginRequest> requested_moe(Reader& reader);

// The type that "torch_autocast" asks for, if it is enabled.
std::optional<std::string> requested_autocast(Reader& reader, bool is_on_gpu);

// fp16 needs a loss scale under autocast too, so fp32 weights then get the plugin fp16.
void scale_loss_for_autocast(PluginRequest& precision, const std::optional<std::string>& autocast);

// Whether "data_types.buffer_dtype" asks for the 16-bit type of that precision.
bool requests_buffer_cast(Reader& reader, const PluginRequest& precision);

// Adds the DeepSpeed keys that say the same as a resolved config's plugin blocks.
void add_deepspeed_switches(Reader& reader, Json& resolved);

}  // namespace drawbar::config
