// Keeps what a run writes away from what it reads. Each throws InputError.
#pragma once

#include "train/request.hpp"

namespace drawbar::train {

// No output may become part of the text.
void refuse_outputs_among_texts(const Request& request);
void refuse_monitors_among_texts(const Request& request, const Config& resolved);

// --metrics and --trace must not overwrite an input, or each other.
void check_report_files(const Request& request, const ModelSource& source);

}  // namespace drawbar::train
