// Turns a request into the NCCL calls that move its data.
#pragma once

#include "communication/common/request.hpp"
#include "group_context.hpp"

namespace drawbar::communication {

// `send` and `receive` are on the device, and are used instead of the buffers in the request.
void launch_collective(const GroupContext& context, const Request& request, const std::byte* send, std::byte* receive);

}  // namespace drawbar::communication
