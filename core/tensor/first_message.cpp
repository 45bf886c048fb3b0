// Gets a few bytes from rank 0 to all ranks before they have a transport.
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "config/settings.hpp"
#include "host/communicator.hpp"
#include "process/environment.hpp"

namespace drawbar::host {
namespace {

// torchrun runs the store itself. Otherwise rank 0 does, for as long as it lives, since the others may be slow to read.
c10d::TCPStore& store_at(const std::string& address, int rank) {
  static c10d::TCPStore store(
      address, {.port = static_cast<uint16_t>(std::stoi(process::variable("MASTER_PORT").value_or("29500"))),
                .isServer = rank == 0 && process::variable("TORCHELASTIC_USE_AGENT_STORE") != "True",
                .waitWorkers = false,
                .useLibUV = false});
  return store;
}

void share_by_store(c10d::TCPStore& store, int rank, std::span<uint8_t> bytes) {
  static int messages = 0;
  const std::string key =
      "drawbar/" + process::variable("TORCHELASTIC_RESTART_COUNT").value_or("0") + "/" + std::to_string(messages++);
  if (rank == 0) store.set(key, std::vector(bytes.begin(), bytes.end()));
  const std::vector<uint8_t> message = store.get(key);
  if (message.size() != bytes.size()) throw Error("the ranks use different transports; give all the same config");
  std::ranges::copy(message, bytes.begin());
}

}  // namespace

void share_first_message(std::span<uint8_t> bytes) {
  const process::Placement place = process::placement();
  if (place.size == 1) return;
  if (const auto address = process::variable("MASTER_ADDR"); address && place.local_size < place.size)
    return share_by_store(store_at(*address, place.rank), place.rank, bytes);
  const drawbar_buffer buffer{bytes.data(), std::ssize(bytes), DRAWBAR_UINT8, {DRAWBAR_CPU, 0}};
  Communicator(config::resolve_host_transport()).run(collective(DRAWBAR_BROADCAST, "first message", {}, buffer));
}

}  // namespace drawbar::host
