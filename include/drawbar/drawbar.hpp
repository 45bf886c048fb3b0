#pragma once

// IWYU pragma: begin_exports
#include "drawbar/analyze.hpp"
#include "drawbar/axis.hpp"
#include "drawbar/config.hpp"
#include "drawbar/engine.hpp"
#include "drawbar/error.hpp"
#include "drawbar/lazy_tensor.hpp"
#include "drawbar/loader.hpp"
#include "drawbar/memory.hpp"
#include "drawbar/nn/as_unit.hpp"
#include "drawbar/nn/embedding_bag_1d.hpp"
#include "drawbar/nn/fused.hpp"
#include "drawbar/nn/moe.hpp"
#include "drawbar/process_group.hpp"
#include "drawbar/world.hpp"
// IWYU pragma: end_exports
