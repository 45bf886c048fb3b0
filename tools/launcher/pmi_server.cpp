// Requests and answers are lines of KEY=VALUE words.
#include "launcher/pmi_server.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <sstream>
#include <utility>

namespace drawbar::launcher {
namespace {

void send_answer(int socket, const std::string& answer) {
  if (!answer.empty()) send(socket, (answer + "\n").c_str(), answer.size() + 1, MSG_NOSIGNAL);
}

}  // namespace

PmiServer::PmiServer(int ranks, std::string job)
    : ranks_(ranks),
      job_(std::move(job)),
      table_{{"PMI_process_mapping", "(vector,(0,1," + std::to_string(ranks) + "))"}} {}

PmiServer::~PmiServer() {
  for (const Connection& connection : connections_) close(connection.socket);
}

void PmiServer::open_connection() {
  std::array ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  connections_.push_back({ends[0]});
  rank_end_ = ends[1];
}

void PmiServer::become_rank() const {
  for (const Connection& connection : connections_) close(connection.socket);
  fcntl(rank_end_, F_SETFD, 0);
  setenv("PMI_FD", std::to_string(rank_end_).c_str(), 1);
  setenv("PMI_RANK", std::to_string(connections_.size() - 1).c_str(), 1);
  setenv("PMI_SIZE", std::to_string(ranks_).c_str(), 1);
}

void PmiServer::rank_has_forked() { close(std::exchange(rank_end_, -1)); }

std::vector<pollfd> PmiServer::descriptors() const {
  std::vector<pollfd> all(connections_.size());
  std::ranges::transform(connections_, all.begin(),
                         [](const Connection& connection) { return pollfd{connection.socket, POLLIN, 0}; });
  return all;
}

void PmiServer::serve() {
  std::array<char, 4096> block{};
  for (Connection& connection : connections_) {
    const ssize_t got = recv(connection.socket, block.data(), block.size(), MSG_DONTWAIT);
    if (got == 0 || (got < 0 && errno == ECONNRESET)) close(std::exchange(connection.socket, -1));
    if (got > 0) connection.unread.append(block.data(), static_cast<size_t>(got));
    for (size_t end = 0; (end = connection.unread.find('\n')) != std::string::npos; connection.unread.erase(0, end + 1))
      send_answer(connection.socket, answer(connection, connection.unread.substr(0, end)));
  }
  settle_barrier();
}

// If a rank has gone, the others are cut off instead of waiting for ever.
void PmiServer::settle_barrier() {
  const bool is_full = std::ranges::all_of(connections_, &Connection::is_in_barrier);
  if (!is_full && std::ranges::count(connections_, -1, &Connection::socket) == 0) return;
  for (Connection& connection : connections_) {
    if (std::exchange(connection.is_in_barrier, false))
      is_full ? send_answer(connection.socket, "cmd=barrier_out") : void(close(std::exchange(connection.socket, -1)));
  }
}

std::string PmiServer::answer(Connection& connection, const std::string& request) {
  std::map<std::string, std::string> fields;
  std::istringstream words(request);
  for (std::string word; words >> word;) fields[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  const std::string& command = fields["cmd"];
  if (command == "barrier_in") {
    connection.is_in_barrier = true;
    return "";
  }
  if (command == "put") table_[fields["key"]] = fields["value"];
  const auto found = table_.find(fields["key"]);
  const std::map<std::string, std::string> answers{
      {"init", "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0"},
      {"get_maxes", "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024"},
      {"get_appnum", "cmd=appnum appnum=0"},
      {"get_my_kvsname", "cmd=my_kvsname kvsname=drawbar_" + job_},
      {"get_universe_size", "cmd=universe_size size=" + std::to_string(ranks_)},
      {"put", "cmd=put_result rc=0"},
      {"get",
       found != table_.end() ? "cmd=get_result rc=0 value=" + found->second : "cmd=get_result rc=-1 msg=unknown"},
      {"finalize", "cmd=finalize_ack"},
  };
  if (answers.contains(command)) return answers.at(command);
  close(std::exchange(connection.socket, -1));
  return "";
}

}  // namespace drawbar::launcher
