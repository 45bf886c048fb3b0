// What a checkpoint holds beside masters and optimizer state.
#pragma once

#include "checkpoint/pieces.hpp"
#include "engine/catalog.hpp"
#include "tensor/random_state.hpp"

namespace drawbar::engine {

inline std::string slot_of_rank(int rank) { return "rank." + std::to_string(rank); }

inline checkpoint::Piece random_piece(int rank) {
  return {"", "random." + std::to_string(rank), {0}, {tensor::random_state().numel()}, 0, tensor::random_state()};
}

// Its values are a copy if the tensor is not contiguous.
inline checkpoint::Piece piece_of(const Holding& holding, const std::string& slot) {
  return {holding.name(),
          slot,
          holding.offsets,
          holding.tensor.sizes().vec(),
          0,
          holding.tensor.detach().contiguous().view(-1)};
}

}  // namespace drawbar::engine
