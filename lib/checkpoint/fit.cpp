#include "checkpoint/fit.hpp"

#include <ATen/ops/empty.h>

#include "checkpoint/model_pieces.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::checkpoint {
namespace {

namespace fs = std::filesystem;
using engine::LocalTensor;
using util::quote;

// True if the stored tensor's shape suits the model's. A buffer that the program had resized is resized again.
bool fits(const Manifest::Tensor& stored, const engine::GlobalTensor& whole, const LocalTensor* local,
          const engine::ShardedModel& model) {
  if (stored.shape == whole.shape) return true;
  if (local == nullptr || local->is_part || whole.role == engine::Role::trainable) return false;
  if (model.frozen_weights().slices_of(*local) != nullptr) return false;
  return stored.shape == local->tensor.sizes() ||
         (!stored.initial_shape.empty() && stored.initial_shape == whole.shape);
}

std::map<std::string, const Manifest::Tensor*> by_name(const std::vector<Manifest::Tensor>& stored,
                                                       const fs::path& source, bool is_strict) {
  std::map<std::string, const Manifest::Tensor*> tensors;
  for (const Manifest::Tensor& tensor : stored) {
    if (tensor.is_left_out && is_strict) {
      throw InputError(source.string() + ": it was saved without frozen parameters, such as " + quote(tensor.names[0]) +
                       "; give the model their values, and make the load not strict (load_module_strict=False)");
    }
    if (tensor.is_left_out) continue;
    for (const std::string& name : tensor.names) tensors[name] = &tensor;
  }
  return tensors;
}

}  // namespace

StoredNames match_tensors(const engine::ShardedModel& model, const std::vector<Manifest::Tensor>& stored,
                          const fs::path& source, bool is_strict) {
  const engine::Catalog& catalog = model.catalog();
  std::map<std::string, const Manifest::Tensor*> unused = by_name(stored, source, is_strict);
  StoredNames names;
  std::vector<std::string> differences;
  for (size_t id = 0; const engine::GlobalTensor& whole : catalog.tensors()) {
    const LocalTensor* local = catalog.local_tensor(id++);
    const Manifest::Tensor* found = nullptr;
    for (const std::string& name : whole.names) {
      if (const auto entry = unused.extract(name); entry && found == nullptr) found = entry.mapped();
    }
    if (found == nullptr) {
      if (is_strict && (local == nullptr || !local->is_scale))
        differences.push_back("it lacks " + quote(whole.names[0]));
    } else if (!fits(*found, whole, local, model)) {
      differences.push_back(quote(whole.names[0]) + " is " + util::show(found->shape) + " there and " +
                            util::show(whole.shape) + " here");
    } else {
      names[whole.names[0]] = found->names[0];
    }
  }
  for (const auto& [name, tensor] : unused) {
    if (is_strict || names.empty()) differences.push_back("this model has no " + quote(name));
  }
  if (differences.empty()) return names;
  throw InputError(
      source.string() + ": it is of another model: " + differences[0] +
      (differences.size() > 1 ? ", and " + std::to_string(differences.size() - 1) + " more tensors differ" : "") +
      "; build the model that was saved");
}

void refuse_untied(const PieceReader& reader, const engine::Catalog& catalog,
                   const std::vector<Manifest::Tensor>& stored, const fs::path& source) {
  const auto values_of = [&](const Manifest::Tensor& tensor) {
    const at::Tensor values = at::empty({c10::multiply_integers(tensor.shape)}, at::kFloat);
    reader.read({tensor.names[0], values_slot, std::vector<int64_t>(tensor.shape.size()), tensor.shape, 0, values});
    return values.view(at::kInt);  // bits are compared, so that NaN equals NaN
  };
  for (const engine::GlobalTensor& whole : catalog.tensors()) {
    if (whole.names.size() == 1) continue;
    const Manifest::Tensor* first = nullptr;
    for (const Manifest::Tensor& tensor : stored) {
      if (tensor.is_left_out || std::ranges::find_first_of(tensor.names, whole.names) == tensor.names.end()) continue;
      if (first == nullptr) {
        first = &tensor;
      } else if (tensor.shape != first->shape || !values_of(tensor).equal(values_of(*first))) {
        throw InputError(source.string() + ": " + quote(first->names[0]) + " and " + quote(tensor.names[0]) +
                         " differ there, but this model has them tied; untie them, or remove one from the file");
      }
    }
  }
}

void check_state(const PieceReader& reader, const std::vector<Piece>& pieces, const fs::path& source) {
  for (const Piece& piece : pieces) {
    const std::optional<std::string> schema = reader.schema_of(piece.tensor, piece.slot);
    if (schema == piece.schema || !piece.slot.starts_with(state_prefix)) continue;
    throw InputError(source.string() + ": the optimizer of " + quote(piece.tensor) + " needs " + quote(piece.slot) +
                     " of the kind " + quote(piece.schema) + ", but " +
                     (schema ? "that is of the kind " + quote(*schema) : "there is none") +
                     "; use the optimizer that was saved, or load only the weights");
  }
}

void check_slot_sizes(const PieceReader& reader, const engine::Optimizers& optimizers, const StoredNames& names,
                      const fs::path& source) {
  for (const engine::StateShard& shard : optimizers.shards()) {
    // A slot with a value for each element may have been saved in parts.
    if (!shard.own_shape || shard.own_shape == shard.local->whole_shape || !names.contains(shard.local->name()))
      continue;
    const Piece piece = piece_of(shard);
    const std::vector<int64_t> saved = reader.shape_of(names.at(piece.tensor), piece.slot).value();
    if (saved == piece.shape) continue;
    throw InputError(source.string() + ": " + quote(piece.slot) + " of " + quote(piece.tensor) + " has the shape " +
                     util::show(saved) + " there and " + util::show(piece.shape) +
                     " here; use the optimizer's options that were saved, or load only the weights");
  }
}

void refuse_unused_state(const PieceReader& reader, const engine::Optimizers& optimizers, const StoredNames& names,
                         const fs::path& source) {
  for (const engine::StateShard& shard : optimizers.shards()) {
    if (!names.contains(shard.local->name())) continue;
    const std::optional<std::string> saved = reader.state_schema_of(names.at(shard.local->name()));
    if (!saved || *saved == shard.schema) continue;
    throw InputError(source.string() + ": the optimizer state of " + quote(shard.local->name()) + " is of the kind " +
                     quote(*saved) + ", but this run's optimizer is of the kind " + quote(shard.schema) +
                     "; use the optimizer that was saved, or load only the weights");
  }
}

}  // namespace drawbar::checkpoint
