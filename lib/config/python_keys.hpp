// The keys that only the Python package can apply, since they concern the program's modules or need its packages.
#pragma once

#include "config/settings.hpp"
#include "config/translate.hpp"

namespace drawbar::config {

// Records a key that would change the result, and that only Python applies.
void add_python_key(Reader& reader, const std::string& path, Settings& settings);

// Reads them into `resolved`. Those that would change the result are also listed in `settings.python_keys`.
void read_python_keys(Reader& reader, const std::optional<std::string>& autocast, Settings& settings, Json& resolved);

// Returns true if "optimizer.type" is the name of an installed optimizer class. Its options are then checked, and the
// block is written to `resolved` for Python to make the class.
bool read_installed_class(Reader& reader, const plugins::Search& search, Settings& settings, Json& resolved);

// DeepSpeed takes the name of any of torch's optimizers and schedulers as a "type". Returns true if the block of that
// kind names one that no plugin can run, and then writes the block to `resolved` for Python to make the class.
bool read_torch_class(Reader& reader, const plugins::Search& search, const std::string& kind, Settings& settings,
                      Json& resolved);

}  // namespace drawbar::config
