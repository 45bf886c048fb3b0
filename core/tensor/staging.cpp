// Collectives on a GPU's buffers, for transports that take only host memory.
#include "host/device.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::host {

std::function<void()> stage_on_host(drawbar_collective& collective, int rank) {
  const at::Tensor target = tensor::view_of(collective.receive);
  const auto replace = [&](drawbar_buffer& buffer, bool is_read) {
    const at::Tensor copy = tensor::empty_on_host(buffer.count, target.scalar_type(), target.device());
    if (is_read) tensor::transfer(copy, tensor::view_of(buffer));
    buffer = tensor::buffer_of(copy);
    return copy;
  };
  const bool is_root = collective.kind == DRAWBAR_BROADCAST && collective.root == rank;
  const at::Tensor sent = collective.kind >= DRAWBAR_REDUCE_SCATTER ? replace(collective.send, true) : at::Tensor();
  const at::Tensor received = replace(collective.receive, is_root || collective.kind == DRAWBAR_ALL_REDUCE);
  tensor::wait_for(target.device());
  return [target, buffers = std::pair(sent, received)] { tensor::transfer(target, buffers.second); };
}

void run_alone(const drawbar_collective& collective) {
  if (collective.kind >= DRAWBAR_REDUCE_SCATTER && collective.receive.data != collective.send.data)
    tensor::view_of(collective.receive).copy_(tensor::view_of(collective.send));
}

}  // namespace drawbar::host
