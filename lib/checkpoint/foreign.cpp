#include "checkpoint/foreign.hpp"

#include "checkpoint/model_pieces.hpp"

namespace drawbar::checkpoint {

Manifest manifest_of(const ForeignCheckpoint& foreign) {
  const CheckpointInfo& info = foreign.info;
  if (info.skipped_steps < 0 || info.step < info.skipped_steps || info.global_batch_size < 0)
    throw InputError(info.folder.string() + ": its counts of steps and samples are impossible; use another checkpoint");
  Manifest manifest;
  manifest.run = info.run;
  manifest.tag = info.tag;
  manifest.steps = info.step;
  manifest.skipped_steps = info.skipped_steps;
  manifest.global_batch = info.global_batch_size;
  manifest.precision = info.precision;
  manifest.precision_state = info.precision_state;
  for (const ForeignCheckpoint::Tensor& tensor : foreign.tensors)
    manifest.tensors.push_back({.names = tensor.names, .shape = tensor.shape, .is_frozen = tensor.is_frozen});
  return manifest;
}

void add_foreign(PieceReader& reader, const ForeignCheckpoint& foreign) {
  std::map<std::string, std::vector<int64_t>> shapes;
  for (const ForeignCheckpoint::Tensor& tensor : foreign.tensors) {
    shapes[tensor.names.at(0)] = tensor.shape;
    reader.add_in_memory(missed_updates_piece(tensor.names[0], tensor.missed_updates), false, foreign.info.folder);
  }
  for (const ForeignCheckpoint::Piece& piece : foreign.pieces) {
    const std::vector<int64_t>& shape = shapes.at(piece.tensor);
    const std::string slot = piece.slot.empty() ? values_slot : std::string(state_prefix) + piece.slot;
    reader.add_in_memory(
        {piece.tensor, slot, std::vector<int64_t>(shape.size()), shape, piece.first, piece.values, piece.schema},
        piece.is_mapped, foreign.info.folder);
  }
}

}  // namespace drawbar::checkpoint
