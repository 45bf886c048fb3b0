// Keeps a second command from writing into a folder that one is writing into.
#pragma once

#include <filesystem>
#include <string>

namespace drawbar::train {

// Locks a file in the folder, since NFS cannot lock a folder. The lock ends with the process, however that ends.
class FolderLock {
 public:
  // Creates the folder if need be. Throws InputError if it is not writable or stays locked. `flag` names it in the
  // message.
  FolderLock(const std::filesystem::path& folder, const std::string& flag);
  FolderLock(FolderLock&&) = delete;
  ~FolderLock();

 private:
  bool try_lock() const;

  std::filesystem::path file_;
  int descriptor_ = -1;
};

}  // namespace drawbar::train
