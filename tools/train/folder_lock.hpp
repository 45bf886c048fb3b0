// Keeps a second command from writing into a folder that one is writing into.
#pragma once

#include <filesystem>
#include <string>

namespace drawbar::train {

// It is a lock on a file in the folder, since NFS cannot lock a folder. It ends with the process, however that ends.
class FolderLock {
 public:
  // Makes the folder if need be. Throws InputError, which calls it `flag`, if it cannot be written to or stays locked.
  FolderLock(const std::filesystem::path& folder, const std::string& flag);
  FolderLock(FolderLock&&) = delete;
  ~FolderLock();

 private:
  bool try_lock() const;

  std::filesystem::path file_;
  int descriptor_ = -1;
};

}  // namespace drawbar::train
