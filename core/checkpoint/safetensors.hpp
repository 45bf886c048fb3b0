#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace drawbar::checkpoint {

// A safetensors file whose header has been checked against its size. Faults throw InputError, naming the file.
class SafetensorsFile {
 public:
  struct Entry {
    at::ScalarType type;
    std::vector<int64_t> shape;
    uint64_t offset;  // in the file
  };

  explicit SafetensorsFile(std::filesystem::path file);

  const std::filesystem::path& path() const { return file_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  at::Tensor read(const std::string& name) const;

 private:
  std::filesystem::path file_;
  std::map<std::string, Entry> entries_;
};

}  // namespace drawbar::checkpoint
