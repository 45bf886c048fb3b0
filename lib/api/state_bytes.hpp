// The size of one parameter's optimizer state, for ResolvedConfig and the memory estimate.
#pragma once

#include <drawbar/abi/precision.h>

#include "config/settings.hpp"
#include "drawbar/resolved_config.hpp"

namespace drawbar {

// `types` are those of this parameter. Throws if the settings name no optimizer.
StateBytes state_bytes_of(const config::Settings& settings, const std::string& parameter,
                          const std::vector<int64_t>& shape, const drawbar_types& types);

}  // namespace drawbar
