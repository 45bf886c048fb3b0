#include "checkpoint/saver.hpp"

#include <random>

#include "checkpoint/gather.hpp"
#include "checkpoint/model_pieces.hpp"
#include "config/choice.hpp"
#include "distributed/agreement.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"
#include "os/tidy_up.hpp"
#include "tensor/messages.hpp"

namespace drawbar::checkpoint {
namespace {

namespace fs = std::filesystem;
using distributed::run_and_gather;
using distributed::run_on_first;
using engine::LocalTensor;
using engine::Role;

constexpr size_t most_user_bytes = size_t{64} << 20U;

void check_options(const SaveOptions& options) {
  if (options.keep < 0) throw InputError("SaveOptions::keep cannot be negative");
  util::require_utf8(options.tag, "SaveOptions::tag");
  for (const auto& [name, bytes] : options.attachments) util::require_utf8(name, "the name of an attachment");
  if (options.user_json.size() > most_user_bytes ||
      (!options.user_json.empty() && !util::Json::accept(options.user_json)))
    throw InputError("SaveOptions::user_json must be JSON of at most 64 MiB");
}

void refuse_within_step(const engine::Stepper& stepper) {
  if (!stepper.is_within_step()) return;
  throw Error(
      "saving works only between steps; wait until a step has ended, or end it early by setting the accumulation "
      "boundary");
}

std::string new_run_name() {
  std::random_device random;
  return std::to_string(random()) + "-" + std::to_string(random());
}

// Each rank saves its own buffers. A resume on another number of ranks uses the first replica's.
std::vector<Piece> own_pieces(const engine::Optimizers& optimizers, engine::Parameters& parameters, int rank) {
  std::vector<Piece> pieces;
  for (const machine::RandomState& state : machine::random_states()) pieces.push_back(random_piece(state, rank));
  for (const engine::StateShard& shard : optimizers.shards()) {
    if (shard.is_primary) pieces.push_back(piece_of(shard));
  }
  for (const auto& [schema, values] : optimizers.model_states()) {
    if (rank == 0) pieces.push_back(model_state_piece(schema, values));
  }
  for (const engine::Parameter& parameter : parameters.trainable()) {
    if (parameter.missed_updates > 0 && parameter.local().replicas->rank() == 0 && parameter.local().start == 0)
      pieces.push_back(missed_updates_piece(parameter.name(), parameter.missed_updates));
  }
  for (const LocalTensor& local : parameters.local_tensors()) {
    if (local.is_part && local.tensor.sizes() != local.initial_shape)
      throw InputError("the part " + util::quote(local.name()) +
                       " has been resized, so it no longer fits the other ranks' parts; make a new Engine");
    const bool is_first = local.replicas->rank() == 0;
    if (local.role == Role::trainable || is_stored_once(local) || (local.role == Role::frozen && !is_first)) continue;
    pieces.push_back(piece_of(local, is_first ? values_slot : slot_of_rank(rank)));
  }
  return pieces;
}

// Returns the optimizer's evaluation weights, which are stored so that an export needs no plugin. All ranks must call
// this.
std::vector<Piece> evaluation_pieces(const engine::ShardedModel& model, access::Weights& weights) {
  std::vector<Piece> pieces;
  if (!model.optimizers().has_evaluation_weights()) return pieces;
  weights.with_weights(true, [&] {
    for (const engine::StateShard& shard : model.optimizers().shards()) {
      if (shard.slot != nullptr || !shard.is_primary) continue;
      Piece& piece = pieces.emplace_back(piece_of(shard));
      piece.slot = evaluation_slot;
      piece.values = tensor::clone(piece.values);
    }
  });
  return pieces;
}

}  // namespace

void Saver::follow(engine::Stepper& stepper, access::Weights& weights) {
  stepper_ = &stepper;
  model_ = &stepper.model();
  weights_ = &weights;
}

void Saver::continue_run(std::string run, const fs::path& checkpoint) {
  run_ = std::move(run);
  last_ = fs::absolute(checkpoint);
}

// An interrupt may have stopped some ranks within an update, or a step before the others.
void Saver::refuse_unfit_state(const SaveOptions& options) const {
  const std::vector<std::string> steps = run_and_gather(model_->world(), "checkpoint", [&] {
    stepper_->refuse_if_half_updated();
    if (!options.allows_within_step) refuse_within_step(*stepper_);
    check_options(options);
    return std::to_string(stepper_->progress().steps);
  });
  if (std::ranges::count(steps, steps[0]) != std::ssize(steps))
    throw Error("the ranks have made " + util::listed(steps) + " steps, so nothing is saved; load a checkpoint");
}

Manifest Saver::make_manifest(const SaveOptions& options) const {
  Manifest manifest{.run = run_,
                    .tag = options.tag,
                    .user_json = options.user_json,
                    .steps = stepper_->progress().steps,
                    .skipped_steps = stepper_->progress().skipped_steps,
                    .global_batch = stepper_->batch().global,
                    .precision = config::to_json(stepper_->precision().choice()).dump(),
                    .precision_state = stepper_->precision().save(),
                    .rates = model_->optimizers().options().program_rates(),
                    .datasets = datasets_->save_positions(stepper_->is_within_step()),
                    .tensors = {},
                    .files = {}};
  for (size_t id = 0; const engine::GlobalTensor& global : current_tensors(*model_)) {
    const engine::LocalTensor* local = model_->catalog().local_tensor(id);
    const std::vector<int64_t>& initial = model_->catalog().tensors()[id++].shape;
    manifest.tensors.push_back({global.names, global.shape, initial != global.shape ? initial : std::vector<int64_t>(),
                                global.role == Role::frozen, options.excludes_frozen && global.role == Role::frozen,
                                local != nullptr && local->is_packed});
  }
  return manifest;
}

void Saver::begin(Save& save, const fs::path& folder) const {
  const ProcessGroup& world = model_->world();
  save.name = run_on_first(world, "checkpoint name", [&] { return save.publisher.name_for(save.manifest.steps); });
  if (is_node_local()) return begin_on_hosts(world, save.publisher, save.name, save.manifest, true, save.draft);
  save.draft = {
      run_on_first(world, "checkpoint folder", [&] { return save.publisher.begin(save.name, save.manifest).string(); }),
      world.rank() == 0, 1};
  // Hosts may mount one folder in different places, and each rank has its own current directory.
  run_and_gather(world, "checkpoint folder", [&] {
    if (folder.is_relative() || !fs::is_directory(save.draft.folder))
      save.draft.folder = save.publisher.draft_for(save.name);
    if (!fs::is_directory(save.draft.folder)) refuse_unshared(save.draft.folder, world.rank());
    return "";
  });
}

// Returns the checkpoints that may have the frozen weights: this run's last, and the folder's latest.
std::vector<fs::path> Saver::earlier_checkpoints(const Save& save) const {
  std::vector<fs::path> earlier;
  if (!last_.empty()) earlier.push_back(last_);
  if (const std::optional<fs::path> latest = RunFolder(save.draft.folder.parent_path()).named_as_latest())
    earlier.push_back(*latest);
  return earlier;
}

void Saver::write_and_publish(Save& save) {
  const ProcessGroup& world = model_->world();
  save.manifest.files = described_files(run_and_gather(world, "checkpoint files", [&] {
    const fs::path file = save.draft.folder / file_name_of(static_cast<size_t>(world.rank()));
    return describe_file(file, write_pieces(file, save.pieces));
  }));
  if (save.draft.hosts > 1) {
    run_and_gather(world, "frozen weights", [&] {
      for (const Manifest::File& file : save.manifest.frozen_files) {
        if (save.draft.is_own) frozen_files_.link(file.checksum, save.draft.folder, earlier_checkpoints(save));
      }
      return "";
    });
    copy_between_hosts(world, files_in(save.draft.folder, save.manifest), save.draft);
  }
  const auto publish = [&] { return save.draft.is_own ? save.publisher.publish(save.name, save.manifest) : ""; };
  for (const std::string& warning : run_and_gather(world, "checkpoint manifest", publish)) {
    if (!warning.empty()) util::warn(warning);
  }
  last_ = fs::path(save.draft.folder).replace_extension();
}

void Saver::decouple(Save& save) {
  const ProcessGroup& world = model_->world();
  run_and_gather(world, "checkpoint copy", [&] {
    if (save.draft.is_own && !last_.empty()) keep_previous(last_, save.draft.folder);
    for (Piece& piece : save.pieces) piece.values = piece.values.to(at::kCPU, piece.values.scalar_type(), false, true);
    return "";
  });
  under_way_ = fs::path(save.draft.folder).replace_extension();
  decoupled_ = std::make_unique<DecoupledSave>(DecoupledSave::Plan{save.publisher, save.name, save.draft.folder,
                                                                   save.manifest, std::move(save.pieces), world.rank(),
                                                                   world.size(), settings_->saving.timeout_seconds});
}

void Saver::finish() {
  if (!decoupled_) return;
  stepper_->backward().meet();
  std::exchange(decoupled_, nullptr)->finish(model_->world());
  last_ = under_way_;
}

Checkpoint Saver::save_checkpoint(const fs::path& folder, const SaveOptions& options) {
  const ProcessGroup& world = model_->world();
  model_->units().refuse_if_running();
  stepper_->backward().meet();
  finish();
  DecoupledSave::wait_for_all_in(folder);
  refuse_unfit_state(options);
  weights_->prepare_save();
  if (run_.empty()) run_ = tensor::broadcast_text(world, new_run_name(), "run name");
  Save save{{folder, options}, make_manifest(options), evaluation_pieces(*model_, *weights_)};
  for (const auto& [name, bytes] : options.attachments) save.pieces.push_back(attachment_piece(name, bytes));
  try {
    begin(save, folder);
    save.manifest.frozen_files = described_files(run_and_gather(world, "frozen weights", [&] {
      std::ranges::move(own_pieces(model_->optimizers(), model_->parameters(), world.rank()),
                        std::back_inserter(save.pieces));
      return options.excludes_frozen ? "" : frozen_files_.store(*model_, save.draft.folder, earlier_checkpoints(save));
    }));
    // State on NVMe may not fit in memory, and copies between hosts need the ranks' collectives.
    const bool can_decouple = !settings_->optimizer_nvme && !settings_->weight_nvme && save.draft.hosts == 1;
    const bool is_wanted = settings_->saving.is_decoupled && !options.is_blocking;
    if (is_wanted && !can_decouple)
      util::note("with NVMe offload or hosts that share no folder, saves are not decoupled");
    is_wanted&& can_decouple ? decouple(save) : write_and_publish(save);
  } catch (const Error&) {
    os::tidy_up_and_rethrow([&] { save.draft.is_own ? abandon(save.draft.folder) : void(); });
  }
  return {folder / save.name,
          save.manifest.steps,
          options.tag,
          options.user_json,
          {},
          decoupled_ ? decoupled_->written() : std::shared_future<void>()};
}

void Saver::save_weights(const fs::path& file) const {
  model_->units().refuse_if_running();
  stepper_->backward().meet();
  refuse_unfit_state({});
  weights_->prepare_save();
  const std::vector<engine::GlobalTensor> tensors = current_tensors(*model_);
  std::vector<SafetensorsWriter::Heading> headings;
  for (const engine::GlobalTensor& global : tensors) {
    for (const std::string& name : global.names)
      headings.push_back({name, global.role == Role::trainable ? at::kFloat : global.type, global.shape});
  }
  std::optional<SafetensorsWriter> writer;
  const auto on_first_rank = [&](const std::function<void()>& work) {
    run_on_first(model_->world(), "weights file", [&] {
      work();
      return "";
    });
  };
  on_first_rank([&] { writer.emplace(file, headings, std::map<std::string, std::string>{{"format", "pt"}}); });
  for_each_whole_tensor(*model_, [&](const std::vector<std::string>& names, const at::Tensor& values) {
    on_first_rank([&] { std::ranges::for_each(names, [&](const std::string& /*name*/) { writer->append(values); }); });
  });
  on_first_rank([&] { writer->publish(); });
}

}  // namespace drawbar::checkpoint
