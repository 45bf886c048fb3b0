// DeepSpeed's index files: rows of integers, as PATH.bin with a table of the rows in PATH.idx.
#pragma once

#include <vector>

#include "drawbar/util/files.hpp"

namespace drawbar::data {

class IndexFile {
 public:
  // Throws InputError, naming the file, unless both files are complete and match each other.
  explicit IndexFile(const std::filesystem::path& path);

  const std::string& name() const { return name_; }
  int64_t rows() const { return rows_; }

  // Returns the index of a row's first element, counting through all rows. For the row after the last, that is the
  // number of elements.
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

// Writes both files, in the narrowest integer type that fits. `lengths` has each row's length; if it is empty, each
// element is a row.
void write_index_file(const std::filesystem::path& path, std::span<const int64_t> elements,
                      std::span<const int64_t> lengths = {});

}  // namespace drawbar::data
