#pragma once

#include "config/settings.hpp"
#include "train/model_source.hpp"

namespace drawbar::train {

// The peak megabytes that a rank of `train` takes at that ZeRO stage, with the settings' batch, precision and
// optimizer.
double estimate_megabytes(const ModelSource& model, const config::Settings& settings, int ranks, int stage);

}  // namespace drawbar::train
