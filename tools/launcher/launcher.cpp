#include "launcher/launcher.hpp"

#include <netinet/in.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <set>
#include <sstream>
#include <vector>

#include "distributed/launcher_link.hpp"
#include "distributed/stop_signals.hpp"
#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"
#include "launcher/pmi_server.hpp"
#include "os/environment.hpp"
#include "os/openmp_marker.hpp"

namespace drawbar::launcher {
namespace {

using distributed::Failure;
using os::remove_openmp_marker;
using util::exit_bad_input;
using util::exit_by_signal;
using util::exit_failure;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// When a rank fails only because another is gone, that other rank gets this long to say why.
constexpr Seconds grace_for_the_cause{1.0};

std::string cause_of_death(int signal) {
  const char* hint = "; Linux does that when memory runs out, and `drawbar plan` finds a config that fits";
  return std::string(strsignal(signal)) + (signal == SIGKILL ? hint : "");
}

// Turns stop signals and SIGCHLD into a descriptor that can be polled.
class Signals {
 public:
  Signals() {
    sigset_t caught;
    sigemptyset(&caught);
    for (const int signal : {SIGINT, SIGTERM, SIGCHLD, SIGPIPE}) sigaddset(&caught, signal);
    struct sigaction hangup{};
    sigaction(SIGHUP, nullptr, &hangup);
    if (hangup.sa_handler != SIG_IGN) sigaddset(&caught, SIGHUP);  // under nohup it stays ignored
    std::signal(SIGCHLD, SIG_DFL);                                 // ignoring it would lose the exit statuses
    sigprocmask(SIG_BLOCK, &caught, &previous_mask_);
    descriptor_ = signalfd(-1, &caught, SFD_NONBLOCK | SFD_CLOEXEC);
  }
  Signals(Signals&&) = delete;
  ~Signals() {
    take_request_to_end();  // a repeated Ctrl-C would otherwise end us before the cause is printed
    restore();
  }

  void restore() const {
    close(descriptor_);
    sigprocmask(SIG_SETMASK, &previous_mask_, nullptr);
  }

  int descriptor() const { return descriptor_; }

  // Reads the pending signals, and returns the last one that asks the run to end. Its number is 0 if there is none.
  signalfd_siginfo take_request_to_end() const {
    signalfd_siginfo request{};
    signalfd_siginfo info{};
    while (read(descriptor_, &info, sizeof(info)) == sizeof(info)) {
      if (info.ssi_signo != SIGCHLD && info.ssi_signo != SIGPIPE) request = info;
    }
    return request;
  }

 private:
  sigset_t previous_mask_{};
  int descriptor_ = -1;
};

std::set<pid_t> own_children() {
  std::set<pid_t> children;
  if (siginfo_t any{}; waitid(P_ALL, 0, &any, WEXITED | WNOHANG | WNOWAIT) != 0) return children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    std::string line;
    std::getline(std::ifstream(entry.path() / "stat"), line);
    // "pid (name) state parent ...", where the name may hold anything.
    std::istringstream fields(line.substr(line.rfind(')') + 1));
    char state = 0;
    pid_t parent = 0;
    if (fields >> state >> parent && parent == getpid()) children.insert(std::stoi(line));
  }
  return children;
}

std::string new_job_name() {
  std::random_device random;
  return std::to_string(getpid()) + "-" + std::to_string(random()) + std::to_string(random());
}

class Job {
 public:
  Job(int ranks, const std::function<int()>& body) : size_(ranks), pmi_(ranks, id_) {
    remove_openmp_marker(getpid());
    // The orphans of ranks become our children, so that they can be found and ended.
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    std::fflush(nullptr);
    const pid_t launcher = getpid();
    for (int rank = 0; rank < ranks; ++rank) {
      pmi_.open_connection();
      const pid_t pid = fork();
      if (pid == 0) run_rank(rank, launcher, body);
      pmi_.rank_has_forked();
      if (pid < 0) {
        record({rank, exit_failure, false, std::string("cannot start a process: ") + std::strerror(errno)});
        return;
      }
      running_[pid] = rank;
    }
  }
  Job(Job&&) = delete;

  ~Job() {
    for (const auto& [pid, rank] : running_) kill(pid, SIGKILL);
    for (const auto& [pid, rank] : running_) {
      waitpid(pid, nullptr, 0);
      remove_openmp_marker(pid);
    }
    // A killed process's children are reparented to the launcher, so repeat until none are left.
    for (std::set<pid_t> orphans = find_orphans(); !orphans.empty(); orphans = find_orphans()) {
      for (const pid_t pid : orphans) kill(pid, SIGKILL);
      for (const pid_t pid : orphans) waitpid(pid, nullptr, 0);
    }
    prctl(PR_SET_CHILD_SUBREAPER, 0);
  }

  Outcome supervise(std::optional<Seconds> time_limit, const std::function<bool()>& has_progressed) {
    auto began = Clock::now();
    while (true) {
      reap();
      pmi_.serve();
      const signalfd_siginfo request = signals_.take_request_to_end();
      if (const auto signal = static_cast<int>(request.ssi_signo);
          signal != 0 && !leaves_to_the_ranks(signal, request.ssi_code))
        return stopped_by(signal);
      if (failure_ && failure_->exit_status == exit_by_signal + passed_signal_ && passed_signal_ != 0)
        return stopped_by(passed_signal_);
      if (failure_ &&
          (!failure_->is_consequence || running_.empty() || Clock::now() - failed_at_ > grace_for_the_cause)) {
        return {failure_->exit_status, failure_->message, false, false, failure_->exit_status > exit_by_signal};
      }
      if (running_.empty()) return {};
      if (has_progressed && has_progressed()) began = Clock::now();
      if (time_limit && Clock::now() - began > *time_limit) return {exit_failure, "timed out", false, true};
      std::vector<pollfd> events = pmi_.descriptors();
      events.insert(events.end(), {{signals_.descriptor(), POLLIN, 0}, {link_.descriptor(), POLLIN, 0}});
      if (!has_ended_child()) poll(events.data(), events.size(), 100);
    }
  }

 private:
  static Outcome stopped_by(int signal) {
    return {exit_by_signal + signal, std::string("stopped by signal: ") + strsignal(signal), true, false};
  }

  // Forwards a first stop signal to ranks that catch it. Returns false if the launcher must end them itself.
  bool leaves_to_the_ranks(int signal, int code) {
    if (!can_ranks_stop_) return false;
    if (passed_signal_ != 0) return !distributed::is_second_request(signal, code, Clock::now() - passed_at_);
    link_.ask_to_stop(signal);
    passed_signal_ = signal;
    passed_at_ = Clock::now();
    util::print("stopping after this step; to stop at once, press Ctrl-C again, or signal again in " +
                std::to_string(distributed::repeat_window.count()) + " s");
    return true;
  }

  [[noreturn]] void run_rank(int rank, pid_t launcher, const std::function<int()>& body) const {
    signals_.restore();
    link_.become_rank();
    pmi_.become_rank();
    if (getppid() != launcher) _exit(exit_failure);
    for (const char* name : {"RANK", "LOCAL_RANK"}) setenv(name, std::to_string(rank).c_str(), 1);
    for (const char* name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE"}) setenv(name, std::to_string(size_).c_str(), 1);
    setenv("DRAWBAR_JOB", id_.c_str(), 1);
    int status = exit_failure;
    try {
      status = body();
    } catch (...) {
      status = util::report_failure(std::current_exception());
    }
    std::fflush(nullptr);
    _exit(status);
  }

  std::set<pid_t> find_orphans() const {
    std::set<pid_t> orphans = own_children();
    for (const pid_t pid : inherited_children_) orphans.erase(pid);
    return orphans;
  }

  static bool has_ended_child() {
    siginfo_t info{};
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0;
  }

  void read_reports() {
    Failure failure;
    while (link_.receive(failure)) {
      if (failure.exit_status == 0) {
        can_ranks_stop_ = true;
        continue;
      }
      reported_.push_back(failure.rank);
      if (size_ > 1 && failure.exit_status != exit_bad_input && !failure.is_consequence) {
        failure.message = "rank " + std::to_string(failure.rank) + ": " + failure.message;
      }
      record(failure);
    }
  }

  void reap() {
    read_reports();
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto ended = running_.extract(pid);
      if (ended.empty()) continue;
      const int rank = ended.mapped();
      remove_openmp_marker(pid);
      read_reports();
      link_.announce_departure(rank);
      if (status == 0 || std::ranges::count(reported_, rank) > 0) continue;
      const std::string who = "rank " + std::to_string(rank);
      if (WIFEXITED(status)) {
        record({rank, WEXITSTATUS(status), false, who + " exited with status " + std::to_string(WEXITSTATUS(status))});
      } else {
        record({rank, exit_by_signal + WTERMSIG(status), false, who + " died: " + cause_of_death(WTERMSIG(status))});
      }
    }
  }

  // Keeps the first failure, unless that only followed from another rank's and this one did not.
  void record(const Failure& failure) {
    if (failure_ && (!failure_->is_consequence || failure.is_consequence)) return;
    failure_ = failure;
    failed_at_ = Clock::now();
  }

  int size_;
  std::string id_ = new_job_name();
  std::set<pid_t> inherited_children_ = own_children();  // such as the tee of a shell's `2> >(tee log)`
  Signals signals_;
  distributed::LauncherLink link_;
  PmiServer pmi_;
  bool can_ranks_stop_ = false;
  int passed_signal_ = 0;
  Clock::time_point passed_at_;
  std::map<pid_t, int> running_;
  std::vector<int> reported_;
  std::optional<Failure> failure_;
  Clock::time_point failed_at_;
};

// Returns a free port, or 0 if there is no network.
uint16_t free_loopback_port() {
  sockaddr_in address{.sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  const int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (bind(probe, generic, size) == 0) getsockname(probe, generic, &size);
  close(probe);
  return ntohs(address.sin_port);
}

}  // namespace

Outcome run_ranks(int ranks, const std::function<int()>& body, std::optional<Seconds> time_limit,
                  const std::function<bool()>& has_progressed) {
  return Job(ranks, body).supervise(time_limit, has_progressed);
}

Outcome run_command(int ranks, const std::vector<std::string>& command) {
  os::refuse_unknown_launcher();
  const std::string port = std::to_string(free_loopback_port());
  return run_ranks(ranks, [&]() -> int {
    // torch.distributed reads these three variables.
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    setenv("MASTER_PORT", port.c_str(), 1);
    setenv("GLOO_SOCKET_IFNAME", "lo", 0);
    setenv("OMP_NUM_THREADS", std::to_string(std::max(1, os::usable_cores() / ranks)).c_str(), 0);
    std::vector<std::string> words = command;
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    execvp(arguments[0], arguments.data());
    const std::string reason = std::strerror(errno);
    throw InputError("cannot run " + util::quote(command[0]) + ": " + reason + "; give its path, as in ./program");
  });
}

int conclude(const Outcome& outcome) {
  if (outcome.exit_status != 0) util::print("error: " + outcome.message);
  return outcome.exit_status;
}

}  // namespace drawbar::launcher
