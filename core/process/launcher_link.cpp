#include "process/launcher_link.hpp"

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
#include "process/environment.hpp"
#include "process/log.hpp"

namespace drawbar::process {
namespace {

constexpr const char* link_variable = "DRAWBAR_LAUNCHER_LINK";

struct Datagram {
  int rank;
  int exit_status;
  bool is_consequence;
  std::array<char, 8192> message;
};

// With the inode, since a program in between may have closed the descriptor and reused its number.
std::string name_of(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 ? std::to_string(descriptor) + ":" + std::to_string(status.st_ino) : "";
}

int leading_number(const char* name) {
  return static_cast<int>(std::strtol(variable(name).value_or("0").c_str(), nullptr, 10));
}

int inherited_link() {
  const int descriptor = leading_number(link_variable);
  return variable(link_variable) == name_of(descriptor) ? descriptor : -1;
}

// A launched program needs no set-up of its own: it ends with its parent, and an uncaught exception is reported.
[[gnu::constructor]] void adopt_launched_program() {
  if (inherited_link() < 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::set_terminate([] {
    if (!std::current_exception()) std::abort();
    std::fflush(nullptr);
    _exit(report_failure(std::current_exception()));
  });
}

}  // namespace

Failure describe_failure(const std::exception_ptr& exception) {
  Failure failure;
  failure.rank = leading_number("RANK");
  try {
    std::rethrow_exception(exception);
  } catch (const c10::Error& error) {
    failure.message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    failure.message = error.what();
    if (dynamic_cast<const InputError*>(&error) != nullptr) failure.exit_status = exit_bad_input;
    failure.is_consequence = dynamic_cast<const PeerError*>(&error) != nullptr;
  } catch (...) {
    failure.message = "an exception of unknown type";
  }
  return failure;
}

int report_failure(const std::exception_ptr& exception) {
  const Failure failure = describe_failure(exception);
  Datagram datagram{failure.rank, failure.exit_status, failure.is_consequence, {}};
  failure.message.copy(datagram.message.data(), datagram.message.size() - 1);
  if (send(inherited_link(), &datagram, sizeof(datagram), MSG_NOSIGNAL) < 0) print("error: " + failure.message);
  return failure.exit_status;
}

int32_t departed_rank() {
  int32_t rank = -1;
  // Peeked, so that it stays there for the other ranks.
  return recv(inherited_link(), &rank, sizeof(rank), MSG_PEEK | MSG_DONTWAIT) == sizeof(rank) ? rank : -1;
}

LauncherLink::LauncherLink() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot make a socket for the ranks");
  }
  launcher_end_ = ends[0];
  rank_end_ = ends[1];
}

LauncherLink::~LauncherLink() {
  close(launcher_end_);
  close(rank_end_);
}

void LauncherLink::become_rank() const {
  close(launcher_end_);
  fcntl(rank_end_, F_SETFD, 0);
  setenv(link_variable, name_of(rank_end_).c_str(), 1);
  adopt_launched_program();
}

bool LauncherLink::receive(Failure& failure) const {
  Datagram datagram{};
  if (recv(launcher_end_, &datagram, sizeof(datagram), MSG_DONTWAIT) != sizeof(datagram)) return false;
  datagram.message.back() = '\0';
  failure = {datagram.rank, datagram.exit_status, datagram.is_consequence, datagram.message.data()};
  return true;
}

void LauncherLink::announce_departure(int32_t rank) const {
  send(launcher_end_, &rank, sizeof(rank), MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace drawbar::process
