#include "rendezvous.hpp"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>
#include <thread>
#include <vector>

namespace drawbar::communication {
namespace {

struct Address {
  explicit Address(const std::string& id) {
    const std::string name = "drawbar-" + std::to_string(geteuid()) + "-" + id;
    if (name.size() >= sizeof(address.sun_path)) throw sdk::Error("the job id \"" + id + "\" is too long");
    name.copy(&address.sun_path[1], name.size());
    length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  socklen_t length = 0;
};

// One byte of data, with room for one file descriptor.
struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

class Rendezvous {
 public:
  Rendezvous(const drawbar_world& world, Seconds timeout) : world_(world), address_(world.id), timeout_(timeout) {}

  void serve(const File& memory) const {
    const File listener = new_socket();
    checked(bind(listener.get(), address_.get(), address_.length), "claim the job's name; is a twin running?");
    checked(listen(listener.get(), world_.size), "listen for ranks");
    // Nobody is served until all are here, so no rank can finish and leave while another is on its way.
    std::vector<File> peers;
    while (std::cmp_less(peers.size() + 1, world_.size)) {
      while (!is_readable(listener)) check_peers_and_deadline();
      File peer(checked(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept a rank"));
      if (is_same_user(peer)) peers.push_back(std::move(peer));
    }
    for (const File& peer : peers) send_file(peer, memory);
  }

  File fetch() const {
    const File server = new_socket();
    while (connect(server.get(), address_.get(), address_.length) != 0) {
      check_peers_and_deadline();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (!is_same_user(server)) throw sdk::Error("another user's process holds this job's name");
    while (!is_readable(server)) check_deadline();
    return receive_file(server);
  }

 private:
  static File new_socket() { return File(checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "make a socket")); }

  static bool is_readable(const File& socket) {
    pollfd request{.fd = socket.get(), .events = POLLIN, .revents = 0};
    return poll(&request, 1, liveness_interval.count()) > 0;
  }

  static bool is_same_user(const File& socket) {
    ucred peer{};
    socklen_t size = sizeof(peer);
    checked(getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "identify a rank");
    return peer.uid == geteuid();
  }

  static void send_file(const File& socket, const File& file) {
    DescriptorMessage message;
    cmsghdr* control = CMSG_FIRSTHDR(&message.header);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    control->cmsg_len = CMSG_LEN(sizeof(int));
    const int descriptor = file.get();
    std::memcpy(CMSG_DATA(control), &descriptor, sizeof(int));
    if (sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) < 0) {
      throw sdk::Error("a rank ended during start-up", DRAWBAR_PEER_FAILURE);
    }
  }

  static File receive_file(const File& socket) {
    DescriptorMessage message;
    if (recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC) <= 0 || CMSG_FIRSTHDR(&message.header) == nullptr) {
      throw sdk::Error("rank 0 gave up during start-up", DRAWBAR_PEER_FAILURE);
    }
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(CMSG_FIRSTHDR(&message.header)), sizeof(int));
    return File(descriptor);
  }

  void check_peers_and_deadline() const {
    if (const int gone = world_.departed_rank(); gone >= 0) {
      throw sdk::Error("rank " + std::to_string(gone) + " exited without joining the others", DRAWBAR_PEER_FAILURE);
    }
    check_deadline();
  }

  void check_deadline() const {
    const auto now = Clock::now();
    if (now - suspension_.running_since(began_, now) < timeout_) return;
    throw sdk::Error("timed out waiting for all " + std::to_string(world_.size) +
                     " ranks to start; raise communication.params.timeout_s if they are only slow");
  }

  drawbar_world world_;
  Address address_;
  Seconds timeout_;
  Clock::time_point began_ = Clock::now();
  mutable SuspensionDetector suspension_;
};

}  // namespace

File share_memory_file(const drawbar_world& world, Seconds timeout) {
  const Rendezvous rendezvous(world, timeout);
  if (world.rank != 0) return rendezvous.fetch();
  File memory(checked(memfd_create("drawbar-shm", MFD_CLOEXEC), "create shared memory"));
  if (world.size > 1) rendezvous.serve(memory);
  return memory;
}

}  // namespace drawbar::communication
