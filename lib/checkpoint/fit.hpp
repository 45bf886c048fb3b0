// Checks that a checkpoint fits the model and its optimizers. Each function throws an InputError that names `source`.
#pragma once

#include "checkpoint/manifest.hpp"
#include "checkpoint/pieces.hpp"
#include "engine/sharded_model.hpp"

namespace drawbar::checkpoint {

// Maps each of the model's tensors that the checkpoint has to the name that it is stored under.
using StoredNames = std::map<std::string, std::string>;

StoredNames match_tensors(const engine::ShardedModel& model, const std::vector<Manifest::Tensor>& stored,
                          const std::filesystem::path& source, bool is_strict);

// Tensors that are stored apart can be loaded into one tied tensor only if they are equal.
void refuse_untied(const PieceReader& reader, const engine::Catalog& catalog,
                   const std::vector<Manifest::Tensor>& stored, const std::filesystem::path& source);

// Checks that each piece of optimizer state is stored, and is of the same kind.
void check_state(const PieceReader& reader, const std::vector<Piece>& pieces, const std::filesystem::path& source);

// Checks the slots that have their own shape, since that may depend on the optimizer's options.
void check_slot_sizes(const PieceReader& reader, const engine::Optimizers& optimizers, const StoredNames& names,
                      const std::filesystem::path& source);

// An optimizer without state, such as plain SGD, asks for no slot that `check_state` could miss.
void refuse_unused_state(const PieceReader& reader, const engine::Optimizers& optimizers, const StoredNames& names,
                         const std::filesystem::path& source);

}  // namespace drawbar::checkpoint
