// Writes a copy of a rank's state on another thread, while the training goes on. That thread cannot use the ranks'
// collectives, so each rank leaves a note in the draft when its file is whole, and rank 0 waits for those.
#pragma once

#include <atomic>

#include "checkpoint/pieces.hpp"
#include "checkpoint/publisher.hpp"
#include "drawbar/process_group.hpp"

namespace drawbar::checkpoint {

class DecoupledSave {
 public:
  struct Plan {
    Publisher publisher;
    std::string name;
    std::filesystem::path draft;
    Manifest manifest;          // without the ranks' files
    std::vector<Piece> pieces;  // in host memory that nothing else changes
    int rank;
    int ranks;
    double timeout_seconds;
  };

  explicit DecoupledSave(Plan plan);
  DecoupledSave(DecoupledSave&&) = delete;

  // Waits for the thread, and prints a failure that nobody has been told of.
  ~DecoupledSave();

  const std::shared_future<void>& written() const { return written_; }

  // Waits for the saves that any engine of this process has under way into that folder, or into one around it.
  static void wait_for_all_in(const std::filesystem::path& folder);

  // Waits until the checkpoint has its name, and throws on all ranks if any has failed. All ranks call.
  void finish(const ProcessGroup& world);

 private:
  void run();
  void publish();
  void wait_until_published(const std::string& note) const;

  // Polls, and returns false if the time is up or `finish` has ended the wait.
  bool wait_until(const std::function<bool()>& is_done) const;

  Plan plan_;
  std::string warning_;
  bool is_reported_ = false;
  std::atomic<bool> stops_waiting_ = false;
  std::shared_future<void> written_;  // declared last, since its thread uses the other members
};

}  // namespace drawbar::checkpoint
