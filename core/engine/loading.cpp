// Checkpoints and plain weights, on their way in. All is checked before anything is changed.
#include "checkpoint/json.hpp"
#include "checkpoint/run_folder.hpp"
#include "config/choice.hpp"
#include "engine/state.hpp"
#include "engine/stored_slots.hpp"
#include "process/log.hpp"
#include "tensor/messages.hpp"

namespace drawbar {
namespace {

namespace fs = std::filesystem;
using checkpoint::Manifest;
using checkpoint::Piece;
using checkpoint::PieceReader;
using engine::Holding;
using process::quote;
using tensor::together;

// From each of the model's tensors to the name that it is stored under.
using StoredNames = std::map<std::string, std::string>;

StoredNames match_tensors(const engine::Catalog& catalog, const std::vector<Manifest::Tensor>& stored,
                          const fs::path& source) {
  std::map<std::string, const Manifest::Tensor*> unused;
  for (const Manifest::Tensor& tensor : stored) {
    for (const std::string& name : tensor.names) unused[name] = &tensor;
  }
  StoredNames names;
  std::vector<std::string> differences;
  for (const engine::Catalog::Whole& whole : catalog.tensors()) {
    const Manifest::Tensor* found = nullptr;
    for (const std::string& name : whole.names) {
      if (const auto entry = unused.extract(name); entry && found == nullptr) found = entry.mapped();
    }
    if (found == nullptr) {
      differences.push_back("it lacks " + quote(whole.names[0]));
    } else if (found->shape != whole.shape) {
      differences.push_back(quote(whole.names[0]) + " is " + config::show(found->shape) + " there and " +
                            config::show(whole.shape) + " here");
    } else {
      names[whole.names[0]] = found->names[0];
    }
  }
  for (const auto& [name, tensor] : unused) differences.push_back("this model has no " + quote(name));
  if (differences.empty()) return names;
  throw InputError(
      source.string() + ": it is of another model: " + differences[0] +
      (differences.size() > 1 ? ", and " + std::to_string(differences.size() - 1) + " more tensors differ" : "") +
      "; build the model that was saved");
}

// The pieces of the masters, and perhaps of the optimizers' state, under their stored names.
std::vector<Piece> trained_pieces(const engine::Optimizers& optimizers, const StoredNames& names, bool with_state) {
  std::vector<Piece> pieces;
  for (const auto& [piece, is_primary] : optimizers.pieces()) {
    if (with_state || piece.slot == checkpoint::values_slot) pieces.emplace_back(piece).tensor = names.at(piece.tensor);
  }
  return pieces;
}

void check_state(const PieceReader& reader, const std::vector<Piece>& pieces, const fs::path& source) {
  for (const Piece& piece : pieces) {
    const std::optional<std::string> schema = reader.schema_of(piece.tensor, piece.slot);
    if (schema == piece.schema) continue;
    throw InputError(source.string() + ": the optimizer of " + quote(piece.tensor) + " needs " + quote(piece.slot) +
                     " of the kind " + quote(piece.schema) + ", but " +
                     (schema ? "that is of the kind " + quote(*schema) : "there is none") +
                     "; use the optimizer that was saved, or load only the weights");
  }
}

// `rank` is given if each rank can have its own buffers back.
void read_untrained(const PieceReader& reader, engine::Parameters& parameters, const StoredNames& names,
                    std::optional<int> rank) {
  for (const Holding& holding : parameters.holdings()) {
    if (holding.role == engine::Role::trainable) continue;
    const std::string& name = names.at(holding.name());
    const bool has_own = rank && reader.holds(engine::piece_of(holding, engine::slot_of_rank(*rank)));
    Piece piece = engine::piece_of(holding, has_own ? engine::slot_of_rank(*rank) : checkpoint::values_slot);
    piece.tensor = name;
    reader.read(piece);
    holding.tensor.detach().copy_(piece.values.view(holding.tensor.sizes()));
    parameters.cast_if_due(holding);
  }
}

void read_random_state(const PieceReader& reader, int rank) {
  for (const tensor::RandomState& state : tensor::random_states()) {
    const Piece random = engine::random_piece(state, rank);
    if (reader.schema_of(random.tensor, random.slot) != random.schema)
      return process::warn(
          "the checkpoint's random state is of another LibTorch or device, so random numbers start anew");
    reader.read(random);
    state.restore();
  }
}

// Options that the plugin has gained since do not count.
bool is_same_precision(const Manifest& manifest, const host::Choice& precision) {
  const config::Json now = config::to_json(precision);
  config::Json saved = now;
  saved.merge_patch(checkpoint::parse_object(manifest.precision, "the checkpoint's precision"));
  return saved == now;
}

void refuse_other_batch(const Manifest& manifest, int64_t batch, const fs::path& source) {
  if (manifest.global_batch == batch) return;
  throw InputError(source.string() + ": it was trained with a global batch of " +
                   std::to_string(manifest.global_batch) + ", and this run has " + std::to_string(batch) +
                   "; set \"train_batch_size\" to " + std::to_string(manifest.global_batch) +
                   ", with ranks that divide it, or start a new run from the weights");
}

}  // namespace

std::optional<Checkpoint> Engine::load_checkpoint(const fs::path& folder, const LoadOptions& options) {
  State& s = *state_;
  s.settle();
  const fs::path source = together(s.world, "checkpoint folder", [&] {
    return rank() == 0 ? checkpoint::RunFolder(folder).find(options.step, options.tag).value_or("").string() : "";
  })[0];
  if (source.empty()) return std::nullopt;

  Manifest manifest;
  StoredNames names;
  together(s.world, "checkpoint files", [&] {
    manifest = checkpoint::read_manifest(source);
    names = match_tensors(s.catalog, manifest.tensors, source);
    if (!options.weights_only) refuse_other_batch(manifest, global_batch_size(), source);
    if (const auto group = s.optimizers.opaque_group(); group && !options.weights_only)
      throw InputError(*group + ": a checkpoint holds no state for the client's own optimizer; load only the weights");
    for (auto file = static_cast<size_t>(rank()); file < manifest.files.size();
         file += static_cast<size_t>(world_size()))
      checkpoint::verify_file(source, manifest, file);
    return "";
  });
  PieceReader reader;
  const std::vector<Piece> pieces = trained_pieces(s.optimizers, names, !options.weights_only);
  together(s.world, "checkpoint state", [&] {
    for (size_t file = 0; file < manifest.files.size(); ++file)
      reader.add_pieces(source / checkpoint::file_name_of(file));
    check_state(reader, pieces, source);
    return "";
  });
  together(s.world, "checkpoint values", [&] {
    for (const Piece& piece : pieces) reader.read(piece);
    read_untrained(reader, s.parameters, names,
                   std::ssize(manifest.files) == world_size() ? std::optional(rank()) : std::nullopt);
    if (!options.weights_only && rank() < std::ssize(manifest.files)) read_random_state(reader, rank());
    return "";
  });
  s.optimizers.adopt_masters();
  s.sharding.publish(true);
  if (!options.weights_only) s.resume(manifest);
  return Checkpoint{source, manifest.steps, manifest.tag, manifest.user_json};
}

void Engine::State::resume(const Manifest& manifest) {
  run = manifest.run;
  *steps = manifest.steps;
  skipped_steps = manifest.skipped_steps;
  optimizers.resume(manifest.steps - manifest.skipped_steps, manifest.rates);
  // Under other options, the loss scale starts as they say.
  if (is_same_precision(manifest, settings.precision)) precision.load(manifest.precision_state);
  loss_scale = precision.loss_scale();
  for (const auto& [key, position] : data_positions) *position = {};
  for (const Manifest::Dataset& dataset : manifest.datasets) {
    resumed_sizes[dataset.name] = dataset.samples;

    *position_in(dataset.name, dataset.samples) = {
        dataset.samples_used / (settings.batch.global / settings.batch.accumulation), dataset.clusters};
  }
}

void Engine::load_weights(const fs::path& file) {
  State& s = *state_;
  s.settle();
  together(s.world, "weights file", [&] {
    PieceReader reader;
    std::vector<Manifest::Tensor> stored;
    for (const auto& [name, entry] : reader.add_plain(file).entries()) stored.push_back({{name}, entry.shape});
    const StoredNames names = match_tensors(s.catalog, stored, file);
    for (const Piece& piece : trained_pieces(s.optimizers, names, false)) reader.read(piece);
    read_untrained(reader, s.parameters, names, std::nullopt);
    return "";
  });
  s.optimizers.adopt_masters();
  s.sharding.publish(true);
}

}  // namespace drawbar
