#pragma once

#include "communication/common/request.hpp"
#include "lane.hpp"

namespace drawbar::communication {

// Has NCCL move and reduce the request's data, between these buffers on the device.
void launch_payload(const Lane& lane, const Request& request, const std::byte* send, std::byte* receive);

}  // namespace drawbar::communication
