#include "checkpoint/restorer.hpp"

#include <ATen/ops/empty.h>

#include "checkpoint/fit.hpp"
#include "checkpoint/foreign.hpp"
#include "checkpoint/model_pieces.hpp"
#include "checkpoint/run_folder.hpp"
#include "config/choice.hpp"
#include "distributed/agreement.hpp"
#include "drawbar/util/log.hpp"
#include "tensor/messages.hpp"

namespace drawbar::checkpoint {
namespace {

namespace fs = std::filesystem;
using distributed::run_and_gather;
using engine::LocalTensor;

// Returns the pieces of the master weights, and for `with_state` of the optimizer state, under their stored names.
std::vector<Piece> trained_pieces(const PieceReader& reader, const engine::Optimizers& optimizers,
                                  const StoredNames& names, const StoredNames& with_state) {
  std::vector<Piece> pieces;
  for (const engine::StateShard& shard : optimizers.shards()) {
    const bool has_state = with_state.contains(shard.local->name());
    if ((!has_state && shard.slot != nullptr) || !names.contains(shard.local->name())) continue;
    Piece& piece = pieces.emplace_back(piece_of(shard));
    piece.tensor = names.at(shard.local->name());
    if (!has_state) piece.slot = reader.final_slot_of(piece.tensor);
  }
  for (const auto& [schema, values] : optimizers.model_states()) {
    if (!with_state.empty()) pieces.push_back(model_state_piece(schema, values));
  }
  return pieces;
}

// Reads the frozen parameters and buffers. `rank` is given if each rank can get its own buffers back.
void read_untrained(const PieceReader& reader, const engine::ShardedModel& model, const StoredNames& names,
                    std::optional<int> rank) {
  engine::Parameters& parameters = model.parameters();
  for (const LocalTensor& local : parameters.local_tensors()) {
    if (local.role == engine::Role::trainable || !names.contains(local.name())) continue;
    const std::string& name = names.at(local.name());
    if (const std::vector<engine::Slice>* slices = model.frozen_weights().slices_of(local)) {
      for (const engine::Slice& slice : *slices) {
        Piece piece = piece_of(local, slice);
        piece.tensor = name;
        reader.read(piece);
      }
      continue;
    }
    const bool has_own = rank && (local.is_part ? reader.holds(piece_of(local, slot_of_rank(*rank)))
                                                : reader.shape_of(name, slot_of_rank(*rank)).has_value());
    const std::string slot = has_own ? slot_of_rank(*rank) : values_slot;
    if (const auto shape = reader.shape_of(name, slot); !local.is_part && shape && *shape != local.tensor.sizes())
      local.tensor.set_data(at::empty(*shape, local.tensor.options()));
    Piece piece = piece_of(local, slot);
    piece.tensor = name;
    reader.read(piece);
    local.tensor.detach().copy_(piece.values.view(local.tensor.sizes()));
    parameters.cast_untrained(local);
  }
}

void read_missed_updates(const PieceReader& reader, engine::Parameters& parameters, const StoredNames& names) {
  for (engine::Parameter& parameter : parameters.trainable()) {
    if (names.contains(parameter.name()))
      parameter.missed_updates = checkpoint::read_missed_updates(reader, names.at(parameter.name()));
  }
}

// Resets the optimizer state of the parameters whose state was not loaded. Each counts as having skipped all updates.
void restart_state(engine::ShardedModel& model, const StoredNames& loaded, int64_t updates) {
  for (const engine::StateShard& shard : model.optimizers().shards()) {
    if (shard.slot != nullptr && !loaded.contains(shard.local->name())) tensor::zero(shard.values);
  }
  for (engine::Parameter& parameter : model.parameters().trainable()) {
    if (!loaded.contains(parameter.name())) parameter.missed_updates = updates;
  }
  for (const auto& [schema, values] : model.optimizers().model_states()) {
    if (loaded.empty()) values.zero_();
  }
}

void read_random_state(const PieceReader& reader, int rank) {
  for (const machine::RandomState& state : machine::random_states()) {
    const Piece random = random_piece(state, rank);
    if (reader.schema_of(random.tensor, random.slot) != random.schema)
      return util::warn("the checkpoint's random state is of another LibTorch or device, so random numbers start anew");
    reader.read(random);
    state.restore();
  }
}

// True if the saved loss scale still applies. Options that the plugin has gained since the save do not count. Nor do
// the accumulation and compute dtypes, which have no bearing on the loss scale.
bool is_same_precision(const Manifest& manifest, const host::Choice& precision) {
  util::Json now = config::to_json(precision);
  util::Json saved = now;
  saved.merge_patch(util::parse_object(manifest.precision, "the checkpoint's precision"));
  for (util::Json* one : {&saved, &now}) {
    (*one)["params"].erase("accumulation");
    (*one)["params"].erase("compute");
  }
  return saved == now;
}

// A parameter that was frozen when the checkpoint was saved has no optimizer state there, and starts with none.
StoredNames with_state_among(StoredNames names, const Manifest& manifest) {
  std::set<std::string> frozen;
  for (const Manifest::Tensor& tensor : manifest.tensors) {
    if (tensor.is_frozen) frozen.insert(tensor.names[0]);
  }
  std::erase_if(names, [&](const auto& entry) { return frozen.contains(entry.second); });
  return names;
}

void add_all(PieceReader& reader, const std::vector<StoredFile>& files, const LoadOptions& options) {
  for (const StoredFile& file : files) reader.add_pieces(file.first);
  if (options.foreign) add_foreign(reader, *options.foreign);
}

// Under one path, hosts without a shared folder may have different checkpoints. DeepSpeed's are told apart by name.
std::string identity_of(const fs::path& checkpoint) {
  if (checkpoint.empty() || is_of_deepspeed(checkpoint)) return checkpoint.filename();
  return checksum_of_file(checkpoint / manifest_name);
}

// Verifies this rank's share of the files' checksums.
void verify_own_files(const std::vector<StoredFile>& files, const ProcessGroup& world) {
  for (auto file = static_cast<size_t>(world.rank()); file < files.size(); file += static_cast<size_t>(world.size()))
    verify_file(files[file]);
}

// Missing files of frozen weights are not needed if the model has those very weights. Else the run would go on from
// another model than it has trained, so only a partial load of the weights may go without them. All ranks call.
void go_without_missing_frozen(Manifest& manifest, const engine::ShardedModel& model, const fs::path& source,
                               const LoadOptions& options) {
  const auto is_there = [&](const Manifest::File& file) { return find_frozen_file(source, file).has_value(); };
  const bool has_all = std::ranges::all_of(manifest.frozen_files, is_there);
  if (options.is_strict || tensor::largest_of(model.world(), has_all ? 0 : 1, "frozen files") == 0) return;
  std::vector<std::string> own =
      run_and_gather(model.world(), "frozen sums", [&] { return checksum_of_frozen(model); });
  std::erase(own, "");
  if (!std::ranges::equal(own, manifest.frozen_files, {}, {}, &Manifest::File::checksum)) {
    const std::string fault = source.string() +
                              ": its run's frozen weights are not with it, and the model's own differ " +
                              "or are cut over other ranks";
    if (!options.weights_only)
      throw InputError(fault + "; copy the files frozen-* from its run into that folder, or load only the weights");
    util::warn(fault + "; the model keeps its own");
  }
  manifest.frozen_files.clear();
  for (Manifest::Tensor& tensor : manifest.tensors) tensor.is_left_out = tensor.is_left_out || tensor.is_frozen;
}

}  // namespace

fs::path Restorer::locate(const fs::path& folder, const LoadOptions& options) const {
  saver_->finish();
  if (options.foreign) return options.foreign->info.folder;
  const ProcessGroup& world = model_->world();
  const auto find = [&] { return RunFolder(folder).find(options.step, options.tag).value_or("").string(); };
  DecoupledSave::wait_for_all_in(folder);
  if (saver_->is_node_local()) spread_checkpoint(world, folder, options);
  // The other ranks look too, since a run must not start anew just because rank 0 is on a new host.
  const std::vector<std::string> found = run_and_gather(world, "checkpoint folder", find);
  const std::string& own = found[static_cast<size_t>(world.rank())];
  fs::path source = saver_->is_node_local() || (!own.empty() && !fs::exists(found[0])) ? own : found[0];
  const std::vector<std::string> seen = run_and_gather(world, "checkpoint folder", [&] {
    const std::string& any = *std::ranges::max_element(found);
    if (any.empty() || fs::exists(source)) return identity_of(source);
    if (!saver_->is_node_local()) refuse_unshared(any, world.rank());
    throw InputError(any + ": DeepSpeed wrote it, and only some hosts have it; copy all its files to each host");
  });
  if (const auto other = std::ranges::find_if_not(seen, [&](const auto& one) { return one == seen[0]; });
      other != seen.end())
    refuse_unshared(found[0], static_cast<int>(other - seen.begin()));
  return source;
}

Manifest Restorer::manifest_at(const fs::path& source, const LoadOptions& options) const {
  Manifest manifest = options.foreign ? manifest_of(*options.foreign) : read_manifest(source);
  if (manifest.global_batch == 0) manifest.global_batch = stepper_->batch().global;
  return manifest;
}

std::optional<Checkpoint> Restorer::load_checkpoint(const fs::path& folder, const LoadOptions& options) const {
  weights_->prepare_load();
  const ProcessGroup& world = model_->world();
  const fs::path source = locate(folder, options);
  if (source.empty()) return std::nullopt;
  const bool with_state = !options.weights_only && !options.restarts_optimizer;

  Manifest manifest;
  std::vector<StoredFile> files;
  StoredNames names;
  run_and_gather(world, "checkpoint manifest", [&] {
    manifest = manifest_at(source, options);
    return "";
  });
  go_without_missing_frozen(manifest, *model_, source, options);
  run_and_gather(world, "checkpoint files", [&] {
    files = files_of(source, manifest);
    names = match_tensors(*model_, manifest.tensors, source, options.is_strict);
    if (!options.weights_only) check_resumable(manifest, source, options);
    verify_own_files(files, world);
    return "";
  });
  const StoredNames stateful = with_state ? with_state_among(names, manifest) : StoredNames();
  PieceReader reader;
  std::vector<Piece> pieces;
  Checkpoint loaded{source, manifest.steps, manifest.tag, manifest.user_json};
  run_and_gather(world, "checkpoint state", [&] {
    add_all(reader, files, options);
    refuse_untied(reader, model_->catalog(), manifest.tensors, source);
    loaded.attachments = read_attachments(reader, options.attachments);
    if (const std::string why = options.check ? options.check(loaded) : ""; !why.empty())
      throw InputError(source.string() + ": " + why);
    pieces = trained_pieces(reader, model_->optimizers(), names, stateful);
    if (!with_state) return "";
    check_state(reader, pieces, source);
    check_slot_sizes(reader, model_->optimizers(), stateful, source);
    refuse_unused_state(reader, model_->optimizers(), names, source);
    return "";
  });
  stepper_->abandon_step();
  run_and_gather(world, "checkpoint values", [&] {
    for (const Piece& piece : pieces) reader.read(piece);
    read_untrained(reader, *model_, names,
                   std::ssize(manifest.files) == world.size() ? std::optional(world.rank()) : std::nullopt);
    if (with_state) read_missed_updates(reader, model_->parameters(), stateful);
    if (options.weights_only) return "";
    restart_state(*model_, stateful, manifest.steps - manifest.skipped_steps);
    if (world.rank() < std::ssize(manifest.files)) read_random_state(reader, world.rank());
    return "";
  });
  weights_->publish_masters();
  if (!options.weights_only) resume(manifest, source);
  return loaded;
}

fs::path Restorer::source_of_state(const fs::path& folder, const LoadOptions& options) const {
  if (options.weights_only || options.restarts_optimizer) return {};
  stepper_->backward().meet();
  return locate(folder, options);
}

std::set<std::string> Restorer::lacking_state(const fs::path& folder, const LoadOptions& options) const {
  std::set<std::string> lacking;
  const fs::path source = source_of_state(folder, options);
  if (source.empty() || options.foreign) return lacking;
  run_and_gather(model_->world(), "checkpoint state", [&] {
    PieceReader reader;
    for (size_t rank = 0, ranks = read_manifest(source).files.size(); rank < ranks; ++rank)
      reader.add_pieces(source / file_name_of(rank));
    for (size_t index = 0; index < model_->parameters().size(); ++index) {
      const std::string& name = model_->parameters()[index].name();
      for (const auto& slot : model_->optimizers().state_of(index).slots_of(index)) {
        if (reader.state_schema_of(name) && !reader.schema_of(name, std::string(state_prefix) + slot.first))
          lacking.insert(name);
      }
    }
    return "";
  });
  return lacking;
}

std::vector<at::Tensor> Restorer::trained_in(const fs::path& folder, const LoadOptions& options,
                                             const std::vector<at::Tensor>& parameters) const {
  const ProcessGroup& world = model_->world();
  const fs::path source = source_of_state(folder, options);
  if (source.empty()) return {};
  std::set<std::string> trained;
  run_and_gather(world, "checkpoint files", [&] {
    for (const Manifest::Tensor& tensor : manifest_at(source, options).tensors) {
      if (!tensor.is_frozen) trained.insert(tensor.names.begin(), tensor.names.end());
    }
    return "";
  });
  std::unordered_set<const c10::TensorImpl*> wanted;
  for (const at::Tensor& parameter : parameters) wanted.insert(parameter.unsafeGetTensorImpl());
  std::vector<at::Tensor> found;
  for (const LocalTensor& local : model_->parameters().local_tensors()) {
    if (wanted.contains(local.tensor.unsafeGetTensorImpl()) && trained.contains(local.name()))
      found.push_back(local.tensor);
  }
  return found;
}

void Restorer::check_resumable(const Manifest& manifest, const fs::path& source, const LoadOptions& options) const {
  if (const int64_t batch = stepper_->batch().global; manifest.global_batch != batch) {
    const std::string difference = source.string() + ": it was trained with a global batch of " +
                                   std::to_string(manifest.global_batch) + ", and this run has " +
                                   std::to_string(batch);
    // A curriculum's position is counted in batches, so it cannot resume with another batch size.
    const auto has_curriculum = [](const data::SavedPosition& dataset) { return !dataset.clusters.empty(); };
    if (!options.allows_other_batch || std::ranges::any_of(manifest.datasets, has_curriculum)) {
      throw InputError(difference + "; set \"train_batch_size\" to " + std::to_string(manifest.global_batch) +
                       ", with ranks that divide it, or start a new run from the weights");
    }
    util::warn(difference);
  }
}

void Restorer::resume(const Manifest& manifest, const fs::path& source) const {
  saver_->continue_run(manifest.run, source);
  // If the precision's options have changed, the loss scale starts from its initial value.
  host::Precision& precision = stepper_->precision();
  if (is_same_precision(manifest, precision.choice())) precision.load(manifest.precision_state);
  stepper_->resume(manifest.steps, manifest.skipped_steps, manifest.rates);
  datasets_->set_finished_steps(manifest.steps);
  std::vector<data::SavedPosition> positions = manifest.datasets;
  // With another batch, the loader goes back to where a step of the new size would have begun.
  for (data::SavedPosition& position : positions) {
    if (const int64_t batch = stepper_->batch().global; batch != manifest.global_batch)
      position.samples_used = data::samples_used_with(batch, position, manifest.global_batch);
  }
  datasets_->restore_positions(positions);
}

void Restorer::load_weights(const fs::path& file) const {
  weights_->prepare_load();
  run_and_gather(model_->world(), "weights file", [&] {
    PieceReader reader;
    std::vector<Manifest::Tensor> stored;
    for (const auto& [name, entry] : reader.add_plain(file).entries()) stored.push_back({{name}, entry.shape});
    const StoredNames names = match_tensors(*model_, stored, file, true);
    refuse_untied(reader, model_->catalog(), stored, file);
    stepper_->abandon_step();
    for (const Piece& piece : trained_pieces(reader, model_->optimizers(), names, {})) reader.read(piece);
    read_untrained(reader, *model_, names, std::nullopt);
    return "";
  });
  weights_->publish_masters();
}

}  // namespace drawbar::checkpoint
