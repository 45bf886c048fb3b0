#include "host/plugin.hpp"

namespace drawbar::host {

Plugin::Plugin(const drawbar_plugin& descriptor, std::filesystem::path file)
    : file_(std::move(file)), descriptor_(descriptor), options_(read_list(descriptor.options)) {}

std::optional<std::string> Plugin::why_unavailable() const {
  const drawbar_status status = descriptor_.probe != nullptr ? descriptor_.probe() : drawbar_ok();
  if (status.code == DRAWBAR_SUCCESS) return std::nullopt;
  return std::string("it is unavailable:  ") + (status.message != nullptr ? status.message : "it does not say why");
}

}  // namespace drawbar::host
