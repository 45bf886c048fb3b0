#include "checkpoint/decoupled_save.hpp"

#include <unistd.h>

#include <fstream>
#include <mutex>
#include <regex>
#include <thread>

#include "checkpoint/frozen_files.hpp"
#include "distributed/agreement.hpp"
#include "drawbar/error.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* failed = "failed";

struct UnderWay {
  pid_t process;  // a forked child has the list, but not the threads
  fs::path run;
  std::shared_future<void> written;
};

// The list is never destroyed, since an engine may outlive everything.
auto& saves_under_way() {
  static auto* const saves = new std::map<const DecoupledSave*, UnderWay>();
  return *saves;
}
std::mutex list_mutex;

// A note is empty and says all in its name, so that it fits on a full disk.
std::string note_name(int rank, const std::string& text) {
  return "rank-" + std::to_string(rank) + "-" + text + std::string(note_suffix);
}

// Returns each rank's note, or "" if it has left none yet.
std::vector<std::string> notes_in(const fs::path& draft, int ranks) {
  const std::regex pattern(R"(rank-(\d{1,9})-(.*)\.note)");
  std::vector<std::string> notes(static_cast<size_t>(ranks));
  for (const fs::directory_entry& entry : fs::directory_iterator(draft)) {
    const std::string name = entry.path().filename();
    if (std::smatch parts; std::regex_match(name, parts, pattern)) notes.at(std::stoul(parts[1])) = parts[2];
  }
  return notes;
}

}  // namespace

DecoupledSave::DecoupledSave(Plan plan)
    : plan_(std::move(plan)), written_(std::async(std::launch::async, [this] { run(); })) {
  const std::scoped_lock lock(list_mutex);
  saves_under_way()[this] = {getpid(), plan_.publisher.run_folder(), written_};
}

DecoupledSave::~DecoupledSave() {
  try {
    written_.get();
  } catch (const std::exception& failure) {
    if (!is_reported_) util::print(std::string("error: ") + failure.what());
  }
  const std::scoped_lock lock(list_mutex);
  saves_under_way().erase(this);
}

void DecoupledSave::wait_for_all_in(const fs::path& folder) {
  std::unique_lock lock(list_mutex);
  const auto saves = saves_under_way();
  lock.unlock();
  for (const auto& [owner, save] : saves) {
    std::error_code unknown;
    const fs::path within = fs::relative(folder, save.run, unknown);
    if (save.process == getpid() && (within.empty() || *within.begin() != "..")) save.written.wait();
  }
}

void DecoupledSave::run() {
  try {
    const fs::path file = plan_.draft / file_name_of(static_cast<size_t>(plan_.rank));
    const std::string note =
        note_name(plan_.rank, describe_file(file, write_pieces(file, std::exchange(plan_.pieces, {}))));
    util::NewFile(plan_.draft / note).publish();
    plan_.rank == 0 ? publish() : wait_until_published(note);
  } catch (const std::exception& failure) {
    std::ofstream(plan_.draft / note_name(plan_.rank, failed)).close();
    throw Error("the checkpoint of step " + std::to_string(plan_.manifest.steps) + " was not saved: " + failure.what());
  }
}

bool DecoupledSave::wait_until(const std::function<bool()>& is_done) const {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  for (std::chrono::milliseconds pause(1); !is_done(); pause = std::min(2 * pause, std::chrono::milliseconds(100))) {
    if (stops_waiting_ || std::chrono::duration<double>(Clock::now() - start).count() > plan_.timeout_seconds)
      return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

void DecoupledSave::publish() {
  std::vector<std::string> notes;
  const auto rank_with = [&](const char* note) { return std::ranges::find(notes, note) - notes.begin(); };
  const bool has_all = wait_until([&] {
    notes = notes_in(plan_.draft, plan_.ranks);
    if (rank_with(failed) < plan_.ranks)
      throw Error("rank " + std::to_string(rank_with(failed)) + " could not write its file");
    return rank_with("") == plan_.ranks;
  });
  if (!has_all) {
    throw Error("rank " + std::to_string(rank_with("")) + " has not written its file into " + plan_.draft.string() +
                " within the timeout; raise communication.params.timeout_s if it is only slow");
  }
  plan_.manifest.files = described_files(notes);
  warning_ = plan_.publisher.publish(plan_.name, plan_.manifest);
}

// A launcher may end rank 0 as soon as another rank exits. Rank 0 removes the notes last, from the renamed draft.
void DecoupledSave::wait_until_published(const std::string& note) const {
  wait_until([&] {
    std::error_code gone;
    if (fs::exists(plan_.draft / note, gone)) return fs::exists(plan_.draft / note_name(0, failed), gone);
    return !fs::exists(fs::path(plan_.draft).replace_extension() / note, gone);
  });
}

// The other ranks tell first, since rank 0 knows only that one of them has failed, and not why.
void DecoupledSave::finish(const ProcessGroup& world) {
  is_reported_ = true;
  stops_waiting_ = plan_.rank != 0;
  try {
    for (const bool is_turn_of_first : {false, true}) {
      distributed::run_and_gather(world, "decoupled save", [&] {
        if (is_turn_of_first == (plan_.rank == 0)) written_.get();
        return "";
      });
    }
  } catch (const Error&) {
    stops_waiting_ = true;
    written_.wait();
    if (plan_.rank == 0) abandon(plan_.draft);
    throw;
  }
  if (!warning_.empty()) util::warn(warning_);
}

}  // namespace drawbar::checkpoint
