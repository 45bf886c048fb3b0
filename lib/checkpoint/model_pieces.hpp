// Names the engine's tensors as pieces of a checkpoint, alike for saving and loading.
#pragma once

#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>

#include "checkpoint/pieces.hpp"
#include "engine/optimizer_state.hpp"
#include "machine/random_state.hpp"

namespace drawbar::checkpoint {

inline std::string slot_of_rank(int rank) { return "rank." + std::to_string(rank); }

// Returns the piece for a rank's RNG state. The state's format is LibTorch's, so its size serves as the schema.
inline Piece random_piece(const machine::RandomState& state, int rank) {
  const int64_t count = state.bytes.numel();
  return {"",
          (state.device.is_cpu() ? "random.cpu." : "random.cuda.") + std::to_string(rank),
          {0},
          {count},
          0,
          state.bytes,
          "libtorch/" + std::to_string(count)};
}

// Returns a local tensor as one piece, whose values are a copy if the tensor is not contiguous.
inline Piece piece_of(const engine::LocalTensor& local, const std::string& slot) {
  std::vector<int64_t> offsets = local.offsets;
  offsets.resize(local.tensor.sizes().size());  // the program may have resized the tensor
  return {local.name(), slot, offsets, local.tensor.sizes().vec(), 0, local.tensor.detach().contiguous().view(-1)};
}

// True if the tensor goes into the run's shared files of frozen weights. An empty parameter counts as frozen, but is
// not worth a file.
inline bool is_stored_once(const engine::LocalTensor& local) {
  return local.role == engine::Role::frozen && local.tensor.numel() > 0;
}

inline Piece piece_of(const engine::LocalTensor& frozen, const engine::Slice& slice) {
  return {frozen.name(), values_slot, frozen.offsets, frozen.tensor.sizes().vec(), slice.offset, slice.weight};
}

// Returns the piece that counts the updates that a parameter has skipped. It is stored only if the count is not 0.
inline Piece missed_updates_piece(const std::string& parameter, int64_t count) {
  return {parameter, "missed_updates", {}, {}, 0, at::full({1}, count, at::kLong)};
}

inline int64_t read_missed_updates(const PieceReader& reader, const std::string& parameter) {
  const Piece piece = missed_updates_piece(parameter, 0);
  if (reader.holds(piece)) reader.read(piece);
  return piece.values.item<int64_t>();
}

inline Piece piece_of(const engine::StateShard& shard) {
  const engine::LocalTensor& local = *shard.local;
  const std::string slot = shard.slot != nullptr ? std::string(state_prefix) + shard.slot : values_slot;
  const std::vector<int64_t> shape = shard.own_shape.value_or(local.tensor.sizes().vec());
  const std::vector<int64_t> offsets = shard.own_shape ? std::vector<int64_t>(shape.size()) : local.offsets;
  return {local.name(), slot, offsets, shape, shard.offset, shard.values, shard.slot != nullptr ? shard.schema : ""};
}

inline std::string attachment_slot(const std::string& name) { return "attachment." + name; }

// Returns an attachment as a piece, which borrows the bytes.
inline Piece attachment_piece(const std::string& name, std::string_view bytes) {
  return {"",  attachment_slot(name),
          {0}, {std::ssize(bytes)},
          0,   at::from_blob(const_cast<char*>(bytes.data()), {std::ssize(bytes)}, at::kByte)};
}

inline Piece model_state_piece(const std::string& schema, const at::Tensor& values) {
  return {"", "model." + schema, {0}, {values.numel()}, 0, values, schema};
}

// Returns those of the named attachments that the files hold.
inline std::map<std::string, std::string> read_attachments(const PieceReader& reader,
                                                           const std::vector<std::string>& names) {
  std::map<std::string, std::string> found;
  for (const std::string& name : names) {
    const auto shape = reader.shape_of("", attachment_slot(name));
    if (!shape) continue;
    found[name].resize(static_cast<size_t>(c10::multiply_integers(*shape)));
    reader.read(attachment_piece(name, found[name]));
  }
  return found;
}

}  // namespace drawbar::checkpoint
