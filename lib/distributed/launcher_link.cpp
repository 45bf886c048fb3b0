#include "distributed/launcher_link.hpp"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"
#include "os/environment.hpp"

namespace drawbar::distributed {
namespace {

constexpr const char* link_variable = "DRAWBAR_LAUNCHER_LINK";
constexpr const char* stop_variable = "DRAWBAR_LAUNCHER_STOP";

struct Datagram {
  int rank;
  int exit_status;
  bool is_consequence;
  std::array<char, 8192> message;
};

// The name includes the inode, since a wrapper program may have closed the descriptor and reused its number.
std::string name_of(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 ? std::to_string(descriptor) + ":" + std::to_string(status.st_ino) : "";
}

int leading_number(const char* name) {
  return static_cast<int>(std::strtol(os::variable(name).value_or("0").c_str(), nullptr, 10));
}

int inherited_link(const char* name = link_variable) {
  const int descriptor = leading_number(name);
  return os::variable(name) == name_of(descriptor) ? descriptor : -1;
}

// The number is only peeked at, so that it stays in the socket for the other ranks.
int32_t first_number_from(int link, int32_t otherwise) {
  int32_t number = 0;
  return recv(link, &number, sizeof(number), MSG_PEEK | MSG_DONTWAIT) == sizeof(number) ? number : otherwise;
}

std::string out_of_memory(const std::string& kind) {
  return "the run needs more " + kind +
         " than it can get; lower the micro-batch or the context, raise the ZeRO stage, or take a smaller model "
         "(`drawbar check --model` estimates the need)";
}

// A launched program needs no set-up of its own: it ends with its parent, and an uncaught exception is reported.
[[gnu::constructor]] void adopt_launched_program() {
  // Nothing else ends torchrun's workers if it is killed.
  if (inherited_link() >= 0 || os::variable("TORCHELASTIC_RUN_ID")) prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (inherited_link() < 0) return;
  std::set_terminate([] {
    if (!std::current_exception()) std::abort();
    std::fflush(nullptr);
    _exit(util::report_failure(std::current_exception()));
  });
}

}  // namespace

Failure describe_failure(const std::exception_ptr& exception) {
  Failure failure;
  failure.rank = leading_number(os::variable("RANK") ? "RANK" : "PMI_RANK");
  try {
    std::rethrow_exception(exception);
  } catch (const c10::Error& error) {
    failure.message = error.what_without_backtrace();
    // LibTorch gives only a GPU's lack of memory a type of its own.
    if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) failure.message = out_of_memory("GPU memory");
    if (failure.message.find("DefaultCPUAllocator") != std::string::npos) failure.message = out_of_memory("memory");
  } catch (const std::bad_alloc&) {
    failure.message = out_of_memory("memory");
  } catch (const std::exception& error) {
    failure.message = error.what();
    if (dynamic_cast<const InputError*>(&error) != nullptr) failure.exit_status = util::exit_bad_input;
    failure.is_consequence = dynamic_cast<const PeerError*>(&error) != nullptr;
  } catch (...) {
    failure.message = "an exception of unknown type";
  }
  return failure;
}

int32_t departed_rank() { return first_number_from(inherited_link(), -1); }
int launchers_stop_signal() { return first_number_from(inherited_link(stop_variable), 0); }

void offer_to_stop() {
  const Datagram offer{};
  send(inherited_link(), &offer, sizeof(offer), MSG_NOSIGNAL);
}

LauncherLink::LauncherLink() {
  for (std::array<int, 2>* ends : {&reports_, &stops_}) {
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends->data()) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot make a socket for the ranks");
  }
}

LauncherLink::~LauncherLink() {
  for (const int end : {reports_[0], reports_[1], stops_[0], stops_[1]}) close(end);
}

void LauncherLink::become_rank() const {
  for (const auto& [ends, name] : {std::pair(reports_, link_variable), std::pair(stops_, stop_variable)}) {
    close(ends[0]);
    fcntl(ends[1], F_SETFD, 0);
    setenv(name, name_of(ends[1]).c_str(), 1);
  }
  adopt_launched_program();
}

void LauncherLink::ask_to_stop(int32_t signal) const {
  send(stops_[0], &signal, sizeof(signal), MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool LauncherLink::receive(Failure& failure) const {
  Datagram datagram{};
  if (recv(reports_[0], &datagram, sizeof(datagram), MSG_DONTWAIT) != sizeof(datagram)) return false;
  datagram.message.back() = '\0';
  failure = {datagram.rank, datagram.exit_status, datagram.is_consequence, datagram.message.data()};
  return true;
}

void LauncherLink::announce_departure(int32_t rank) const {
  send(reports_[0], &rank, sizeof(rank), MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace drawbar::distributed

int drawbar::util::report_failure(const std::exception_ptr& exception) {
  const distributed::Failure failure = distributed::describe_failure(exception);
  distributed::Datagram datagram{failure.rank, failure.exit_status, failure.is_consequence, {}};
  failure.message.copy(datagram.message.data(), datagram.message.size() - 1);
  if (send(distributed::inherited_link(), &datagram, sizeof(datagram), MSG_NOSIGNAL) < 0)
    print("error: " + failure.message);
  return failure.exit_status;
}
