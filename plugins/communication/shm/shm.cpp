// The plugin for the processes of one host.
#include "communication/common/shm/transport.hpp"

namespace drawbar::communication {
namespace {

struct Shm : SharedMemory {
  static constexpr sdk::About about{"shm", DRAWBAR_VERSION, "collectives through shared memory, on one host"};
  static constexpr std::array options{timeout_option};

  explicit Shm(const sdk::Setup& setup) : SharedMemory(Seconds(setup.options.number("timeout_s"))) {}
};

}  // namespace
}  // namespace drawbar::communication

DRAWBAR_EXPORT(drawbar::sdk::communication<drawbar::communication::Shm>)
