// DeepSpeed's index files: rows of integers, as PATH.bin with a table of the rows in PATH.idx.
#pragma once

#include <vector>

#include "drawbar/util/files.hpp"

namespace drawbar::data {

class IndexFile {
 public:
  // Throws InputError, naming the file, unless the two are whole and belong together.
  explicit IndexFile(const std::filesystem::path& path);

  const std::string& name() const { return name_; }
  int64_t rows() const { return rows_; }

  // Elements are numbered through all rows. The row after the last starts at their count.
  int64_t start_of(int64_t row) const;
  int64_t count() const { return std::ssize(elements_.bytes()) / element_bytes_; }
  int64_t operator[](int64_t element) const;

 private:
  void check_table();

  std::string name_;
  util::MappedFile table_;
  util::MappedFile elements_;
  int64_t rows_ = 0;
  int64_t element_bytes_ = 1;
  bool is_signed_ = false;
};

// In the narrowest type that fits. `lengths` are those of the rows; without any, each element is a row.
void write_index_file(const std::filesystem::path& path, std::span<const int64_t> elements,
                      std::span<const int64_t> lengths = {});

}  // namespace drawbar::data
