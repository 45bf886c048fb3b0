// Gives another engine's checkpoint the form of Drawbar's own, so that both are checked and resharded alike.
#pragma once

#include "checkpoint/manifest.hpp"
#include "checkpoint/pieces.hpp"
#include "drawbar/checkpoint_reader.hpp"

namespace drawbar::checkpoint {

// The manifest lists no files.
Manifest manifest_of(const ForeignCheckpoint& foreign);

void add_foreign(PieceReader& reader, const ForeignCheckpoint& foreign);

}  // namespace drawbar::checkpoint
