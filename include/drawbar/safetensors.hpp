// Reading and writing safetensors, the file format of Hugging Face's models.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "drawbar/util/checksum.hpp"
#include "drawbar/util/files.hpp"

namespace drawbar {

// A safetensors file whose header has been checked against its size. Faults throw InputError, naming the file.
class SafetensorsFile {
 public:
  struct Entry {
    at::ScalarType type;
    std::vector<int64_t> shape;
    uint64_t offset;  // the byte offset in the file
  };

  explicit SafetensorsFile(std::filesystem::path file);

  const std::filesystem::path& path() const { return file_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }
  at::Tensor read(const std::string& name) const;

  // Reads `count` elements of the flattened tensor, starting at `first`.
  at::Tensor read(const std::string& name, int64_t first, int64_t count) const;

 private:
  void read_header();

  std::filesystem::path file_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> metadata_;
};

// Writes one tensor at a time, so that they need not all be in memory. The file appears only when it is complete.
class SafetensorsWriter {
 public:
  struct Heading {
    std::string name;
    at::ScalarType type;
    std::vector<int64_t> shape;
  };

  SafetensorsWriter(const std::filesystem::path& file, const std::vector<Heading>& headings,
                    const std::map<std::string, std::string>& metadata);

  // Writes the next tensor. Tensors must come in the order of the headings.
  void append(const at::Tensor& tensor);

  // Gives the complete file its final name, and returns its checksum.
  std::string publish();

 private:
  void write(std::span<const std::byte> bytes);

  util::NewFile file_;
  util::Checksum checksum_;
};

}  // namespace drawbar
