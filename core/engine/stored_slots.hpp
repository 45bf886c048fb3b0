// What a checkpoint holds beside masters and optimizer state.
#pragma once

#include "checkpoint/pieces.hpp"
#include "engine/catalog.hpp"
#include "tensor/random_state.hpp"

namespace drawbar::engine {

inline std::string slot_of_rank(int rank) { return "rank." + std::to_string(rank); }

// The bytes are LibTorch's own, so their number stands for their layout.
inline checkpoint::Piece random_piece(int rank) {
  const at::Tensor state = tensor::random_state();
  return {"",    "random.cpu." + std::to_string(rank),       {0}, {state.numel()}, 0,
          state, "libtorch/" + std::to_string(state.numel())};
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
