// What a checkpoint holds beside masters and optimizer state.
#pragma once

#include "checkpoint/pieces.hpp"
#include "engine/catalog.hpp"
#include "tensor/random_state.hpp"

namespace drawbar::engine {

inline std::string slot_of_rank(int rank) { return "rank." + std::to_string(rank); }

// The bytes are LibTorch's own, so their number stands for their layout.
inline checkpoint::Piece random_piece(const tensor::RandomState& state, int rank) {
  const int64_t count = state.bytes.numel();
  return {"",
          (state.device.is_cpu() ? "random.cpu." : "random.cuda.") + std::to_string(rank),
          {0},
          {count},
          0,
          state.bytes,
          "libtorch/" + std::to_string(count)};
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
