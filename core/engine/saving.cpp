// Checkpoints and plain weights, on their way out.
#include <ATen/ops/zeros.h>

#include <random>

#include "checkpoint/run_folder.hpp"
#include "config/choice.hpp"
#include "engine/state.hpp"
#include "engine/stored_slots.hpp"
#include "process/files.hpp"
#include "process/log.hpp"
#include "tensor/device.hpp"
#include "tensor/messages.hpp"

namespace drawbar {
namespace {

namespace fs = std::filesystem;
using checkpoint::Manifest;
using checkpoint::Piece;
using engine::Holding;
using engine::Role;
using tensor::together;

constexpr size_t most_user_bytes = size_t{64} << 20U;

void check(const SaveOptions& options) {
  if (options.keep < 0) throw InputError("SaveOptions::keep cannot be negative");
  process::require_utf8(options.tag, "SaveOptions::tag");
  if (options.user_json.size() > most_user_bytes ||
      (!options.user_json.empty() && !config::Json::accept(options.user_json)))
    throw InputError("SaveOptions::user_json must be JSON of at most 64 MiB");
}

std::string new_run_name() {
  std::random_device random;
  return std::to_string(random()) + "-" + std::to_string(random());
}

// Each rank's buffers are its own. The first replica's also stand for all, should the ranks change.
std::vector<Piece> own_pieces(const engine::Optimizers& optimizers, const std::deque<Holding>& holdings, int rank) {
  std::vector<Piece> pieces;
  for (const tensor::RandomState& state : tensor::random_states()) pieces.push_back(engine::random_piece(state, rank));
  for (const auto& [piece, is_primary] : optimizers.pieces()) {
    if (is_primary) pieces.push_back(piece);
  }
  for (const Holding& holding : holdings) {
    const bool is_first = holding.replicas->rank() == 0;
    if (holding.role == Role::trainable || (holding.role == Role::frozen && !is_first)) continue;
    pieces.push_back(engine::piece_of(holding, is_first ? checkpoint::values_slot : engine::slot_of_rank(rank)));
  }
  return pieces;
}

// Summed as bytes, which works for every type.
at::Tensor assemble_untrained(const engine::Catalog& catalog, size_t id, const ProcessGroup& world) {
  const engine::Catalog::Whole& described = catalog.tensors()[id];
  at::Tensor whole = at::zeros(described.shape, described.type);
  const Holding* own = catalog.holding_of(id);
  if (own != nullptr && own->replicas->rank() == 0) own->box_of(whole).copy_(own->tensor.detach());
  if (whole.numel() > 0) world.all_reduce(whole.view(-1).view(at::kByte), Reduction::sum, described.names[0]);
  return whole;
}

}  // namespace

void Engine::State::settle() {
  if (awaits_step || micro_batch != 0)
    throw Error("saving and loading work only between steps; wait until step returns true");
  sharding.units().close_all();
  tensor::wait_for(device);  // which may still be reading offloaded weights
  optimizers.adopt_edits();
}

Checkpoint Engine::save_checkpoint(const fs::path& folder, const SaveOptions& options) {
  State& s = *state_;
  s.settle();
  s.end_phase(State::program_phase);
  if (s.run.empty()) s.run = tensor::broadcast_text(s.world, new_run_name(), "run name");
  Manifest manifest{.run = s.run,
                    .tag = options.tag,
                    .user_json = options.user_json,
                    .steps = steps(),
                    .skipped_steps = s.skipped_steps,
                    .global_batch = global_batch_size(),
                    .precision = config::to_json(s.settings.precision).dump(),
                    .precision_state = s.precision.save(),
                    .rates = s.optimizers.program_rates(),
                    .datasets = {},
                    .tensors = {},
                    .files = {}};
  for (const auto& [key, position] : s.data_positions)
    manifest.datasets.push_back({key.first, key.second,
                                 position->micro_batches * (global_batch_size() / accumulation_steps()),
                                 position->clusters});
  for (const engine::Catalog::Whole& whole : s.catalog.tensors())
    manifest.tensors.push_back({whole.names, whole.shape});

  const checkpoint::RunFolder run(folder);
  const fs::path draft = together(s.world, "checkpoint folder", [&] {
    check(options);
    if (const auto group = s.optimizers.opaque_group())
      throw InputError(*group +
                       ": only the client knows this optimizer's state, so no checkpoint can hold it; use a plugin, or "
                       "save_weights");
    return rank() == 0 ? run.begin(s.run, steps()).string() : "";
  })[0];
  // A failure to tidy up loses nothing.
  const auto prune = [&](int keep) {
    try {
      if (rank() == 0) run.prune(keep, steps());
    } catch (const fs::filesystem_error& error) {
      process::warn(folder.string() + ": cannot remove an old checkpoint: " + error.what());
    }
  };
  try {
    const auto write_own = [&] {
      const fs::path file = draft / checkpoint::file_name_of(static_cast<size_t>(rank()));
      const std::string checksum =
          checkpoint::write_pieces(file, own_pieces(s.optimizers, s.parameters.holdings(), rank()));
      return std::to_string(fs::file_size(file)) + " " + checksum;
    };
    for (const std::string& file : together(s.world, "checkpoint files", write_own))
      manifest.files.push_back({std::stoull(file), file.substr(file.find(' ') + 1)});
    const fs::path saved = together(s.world, "checkpoint manifest", [&] {
      if (rank() != 0) return std::string();
      std::string published = checkpoint::RunFolder::publish(draft, manifest);
      prune(options.keep);
      return published;
    })[0];
    s.end_phase("checkpoint");
    return {saved, steps(), options.tag, options.user_json};
  } catch (const Error&) {
    prune(0);
    throw;
  }
}

void Engine::save_weights(const fs::path& file) {
  State& s = *state_;
  s.settle();
  std::vector<checkpoint::SafetensorsWriter::Heading> headings;
  for (const engine::Catalog::Whole& whole : s.catalog.tensors()) {
    for (const std::string& name : whole.names)
      headings.push_back({name, whole.role == Role::trainable ? at::kFloat : whole.type, whole.shape});
  }
  std::optional<checkpoint::SafetensorsWriter> writer;
  const auto on_first_rank = [&](const std::function<void()>& work) {
    together(s.world, "weights file", [&] {
      if (rank() == 0) work();
      return "";
    });
  };
  on_first_rank([&] { writer.emplace(file, headings, std::map<std::string, std::string>{{"format", "pt"}}); });
  for (size_t id = 0; const engine::Catalog::Whole& whole : s.catalog.tensors()) {
    const at::Tensor values = whole.role == Role::trainable ? s.optimizers.assemble(whole.names[0], std::nullopt)
                                                            : assemble_untrained(s.catalog, id, s.world);
    on_first_rank(
        [&] { std::ranges::for_each(whole.names, [&](const std::string& /*name*/) { writer->append(values); }); });
    ++id;
  }
  on_first_rank([&] { writer->publish(); });
}

}  // namespace drawbar
