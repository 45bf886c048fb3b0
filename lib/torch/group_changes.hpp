// Changes a running optimizer's options, as a program's own scheduler does.
#pragma once

#include "engine/optimizers.hpp"

namespace drawbar::nn {

// `params` is a JSON object. Throws InputError, and changes nothing, if any option is invalid or needs other
// optimizer state.
void change_options(engine::Optimizers& optimizers, const engine::Parameters& parameters, size_t number,
                    const std::string& params);

// Checks a JSON object against the plugin's option table, and writes it into the choice.
void write_options(host::Choice& choice, const std::string& params, const std::string& owner);

}  // namespace drawbar::nn
