#include "checkpoint/saver.hpp"

#include <random>

#include "checkpoint/gather.hpp"
#include "checkpoint/model_pieces.hpp"
#include "checkpoint/publisher.hpp"
#include "config/choice.hpp"
#include "distributed/agreement.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"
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
      pieces.push_back(missed_updates_piece(parameter));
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
                    .datasets = datasets_->save_positions(),
                    .tensors = {},
                    .files = {}};
  for (size_t id = 0; const engine::GlobalTensor& global : current_tensors(*model_)) {
    const std::vector<int64_t>& initial = model_->catalog().tensors()[id++].shape;
    manifest.tensors.push_back({global.names, global.shape, initial != global.shape ? initial : std::vector<int64_t>(),
                                global.role == Role::frozen, options.excludes_frozen && global.role == Role::frozen});
  }
  for (data::SavedPosition& dataset : manifest.datasets) {
    if (stepper_->is_within_step()) dataset.samples_used -= dataset.samples_used % manifest.global_batch;
  }
  return manifest;
}

std::string Saver::write_own_file(const fs::path& draft, std::vector<Piece> pieces) const {
  const int own_rank = model_->world().rank();
  const fs::path file = draft / file_name_of(static_cast<size_t>(own_rank));
  std::ranges::move(own_pieces(model_->optimizers(), model_->parameters(), own_rank), std::back_inserter(pieces));
  return describe_file(file, write_pieces(file, pieces));
}

Checkpoint Saver::save_checkpoint(const fs::path& folder, const SaveOptions& options) {
  stepper_->refuse_if_half_updated();
  if (!options.allows_within_step) refuse_within_step(*stepper_);
  weights_->prepare_save();
  std::vector<Piece> extras = evaluation_pieces(*model_, *weights_);
  for (const auto& [name, bytes] : options.attachments) extras.push_back(attachment_piece(name, bytes));
  const ProcessGroup& world = model_->world();
  if (run_.empty()) run_ = tensor::broadcast_text(world, new_run_name(), "run name");
  Manifest manifest = make_manifest(options);

  const Publisher publisher(folder, options, manifest);
  const fs::path draft = run_and_gather(world, "checkpoint folder", [&] {
    check_options(options);
    return world.rank() == 0 ? publisher.begin().string() : "";
  })[0];
  try {
    manifest.files =
        described_files(run_and_gather(world, "checkpoint files", [&] { return write_own_file(draft, extras); }));
    if (!options.excludes_frozen) manifest.frozen_files = frozen_files_.store(*model_, draft.parent_path(), draft);
    const fs::path saved =
        run_on_first(world, "checkpoint manifest", [&] { return publisher.publish(draft).string(); });
    return {saved, manifest.steps, options.tag, options.user_json};
  } catch (const Error&) {
    if (world.rank() == 0) publisher.abandon(draft);
    throw;
  }
}

void Saver::save_weights(const fs::path& file) const {
  refuse_within_step(*stepper_);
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
