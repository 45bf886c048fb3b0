// Maps DeepSpeed's keys to plugins. It is the one place that knows the ZeRO stages and which plugin is the default.
#pragma once

#include "config/choice.hpp"

namespace drawbar::config {

// True if a "type" of this name is translated as DeepSpeed's, so that it cannot select a plugin of the same name.
bool is_deepspeed_name(const std::string& kind, const std::string& name);

// Returns the values of "type" that select the plugin by default, its own name first.
std::vector<std::string> type_names_of(const std::string& kind, const std::string& plugin);

// Returns requests whose aliases together cover all DeepSpeed keys that set an option of a plugin.
std::vector<PluginRequest> requests_with_aliases();

std::optional<PluginRequest> requested_optimizer(Reader& reader);
std::optional<PluginRequest> requested_scheduler(Reader& reader);

// Python leaves GPUs and several hosts to torch.distributed, which the program has set up already.
PluginRequest requested_communication(Reader& reader, bool takes_nccl, bool is_python = false);
PluginRequest requested_sharding(Reader& reader, bool has_optimizer_on_host);
// True for the stages whose plugins sum the micro-batches on each rank, and communicate only in a step's last.
bool accumulates_locally(const std::string& sharding);

PluginRequest requested_precision(Reader& reader, bool accumulates);

// Requests the plugin for the "schedule_type" of the block at `path`, or nothing if the program supplies a function.
std::optional<PluginRequest> requested_curriculum(const std::string& path, const std::string& type);

// Requests a layer plugin, whose options are in the block `params`. Only "moe" has a block in the config; the program
// gives the other layers' options.
PluginRequest requested_layer(const std::string& name);
std::optional<PluginRequest> requested_moe(Reader& reader);

// Returns the dtype that "torch_autocast" asks for, if it is enabled.
std::optional<std::string> requested_autocast(Reader& reader, bool is_on_gpu);

// fp16 needs a loss scale under autocast too, so fp32 weights then get the plugin fp16.
void scale_loss_for_autocast(PluginRequest& precision, const std::optional<std::string>& autocast);

// Whether "data_types.buffer_dtype" asks for the 16-bit type of that precision.
bool requests_buffer_cast(Reader& reader, const PluginRequest& precision);

// Adds the DeepSpeed keys that say the same as a resolved config's plugin blocks.
void add_deepspeed_switches(Reader& reader, Json& resolved);

}  // namespace drawbar::config
