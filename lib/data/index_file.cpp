// PATH.idx is little-endian and unpadded: the magic, u64 version, u8 element type, u64 rows, u64 documents, then an i32
// length for each row, an i64 byte offset for each row, and an i64 boundary for each document.
#include "data/index_file.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "drawbar/error.hpp"
#include "drawbar/util/files.hpp"

namespace drawbar::data {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view magic{"MMIDIDX\0\0", 9};
constexpr int64_t header_bytes = 34;

struct ElementType {
  int64_t bytes;
  bool is_signed;

  bool holds(int64_t value) const {
    const int64_t bits = (8 * bytes) - (is_signed ? 1 : 0);
    return (is_signed || value >= 0) && (bits >= 63 || (value >= -(int64_t{1} << bits) && value < int64_t{1} << bits));
  }
};

// The element types in the order of their codes in the file, which start at 1.
constexpr std::array<ElementType, 8> element_types{
    {{1, false}, {1, true}, {2, true}, {4, true}, {8, true}, {2, false}, {4, false}, {8, false}}};

int64_t read_number(std::span<const std::byte> bytes, int64_t at, int64_t width, bool is_signed = true) {
  uint64_t bits = 0;
  std::memcpy(&bits, bytes.data() + at, static_cast<size_t>(width));
  const auto spare = static_cast<unsigned>(64 - (8 * width));
  return is_signed ? static_cast<int64_t>(bits << spare) >> spare : static_cast<int64_t>(bits);
}

// Buffers small writes into larger ones.
class NumberWriter {
 public:
  explicit NumberWriter(const fs::path& file) : file_(file) {}

  void add(std::string_view bytes) {
    pending_ += bytes;
    if (pending_.size() >= size_t{1} << 20U) file_.write(std::exchange(pending_, {}));
  }
  void add(int64_t number, int64_t width) { add({reinterpret_cast<const char*>(&number), static_cast<size_t>(width)}); }
  void publish() {
    file_.write(pending_);
    file_.publish();
  }

 private:
  util::NewFile file_;
  std::string pending_;
};

size_t narrowest_type(std::span<const int64_t> elements) {
  const auto [least, most] = std::ranges::minmax(elements);
  size_t best = least < 0 ? 4 : 7;
  for (size_t i = 0; const ElementType& type : element_types) {
    if (type.is_signed == (least < 0) && type.holds(least) && type.holds(most) &&
        type.bytes < element_types.at(best).bytes)
      best = i;
    ++i;
  }
  return best;
}

// Returns the common stem of the two files, since users often give the .idx or the .bin file instead.
std::string pair_named_by(const fs::path& path) {
  const bool names_one =
      (path.extension() == ".idx" || path.extension() == ".bin") && !fs::exists(path.string() + ".idx");
  return names_one ? fs::path(path).replace_extension() : path;
}

}  // namespace

IndexFile::IndexFile(const fs::path& path)
    : name_(pair_named_by(path)), table_(name_ + ".idx", "index"), elements_(name_ + ".bin", "index") {
  check_table();
}

void IndexFile::check_table() {
  const auto require = [&](bool condition, const char* file, const char* fault) {
    if (!condition) throw InputError(name_ + file + ": " + fault + "; make the index again with `drawbar analyze`");
  };
  const std::span<const std::byte> table = table_.bytes();
  const int64_t size = std::ssize(table);
  require(std::memcmp(table.data(), magic.data(), std::min(table.size(), magic.size())) == 0, ".idx",
          "it is no index file");
  require(size >= header_bytes, ".idx", "it is cut short");
  require(read_number(table, 9, 8) == 1, ".idx", "its version is not 1");
  const int64_t code = read_number(table, 17, 1);
  require(code >= 1 && code <= std::ssize(element_types), ".idx", "its elements are not integers");
  element_bytes_ = element_types.at(static_cast<size_t>(code - 1)).bytes;
  is_signed_ = element_types.at(static_cast<size_t>(code - 1)).is_signed;
  rows_ = read_number(table, 18, 8);
  const int64_t documents = read_number(table, 26, 8);
  require(rows_ >= 0 && rows_ <= size && documents >= 0 && documents <= size &&
              header_bytes + (12 * rows_) + (8 * documents) <= size,
          ".idx", "it is cut short");
  int64_t end = 0;
  for (int64_t row = 0; row < rows_; ++row) {
    const int64_t length = read_number(table, header_bytes + (4 * row), 4);
    require(length >= 0 && read_number(table, header_bytes + (4 * rows_) + (8 * row), 8) == end, ".idx",
            "its rows do not lie back to back");
    end += length * element_bytes_;
    require(end <= std::ssize(elements_.bytes()), ".bin", "it is cut short, or belongs to another .idx");
  }
  require(end == std::ssize(elements_.bytes()), ".bin", "it is longer than its .idx says");
}

int64_t IndexFile::start_of(int64_t row) const {
  return row == rows_ ? count()
                      : read_number(table_.bytes(), header_bytes + (4 * rows_) + (8 * row), 8) / element_bytes_;
}

int64_t IndexFile::operator[](int64_t element) const {
  return read_number(elements_.bytes(), element * element_bytes_, element_bytes_, is_signed_);
}

void write_index_file(const fs::path& path, std::span<const int64_t> elements, std::span<const int64_t> lengths) {
  if (std::ranges::any_of(lengths, [](int64_t length) { return length > INT32_MAX; }))
    throw InputError(path.string() + ": the format takes at most 2^31 samples of one value; use a finer metric");
  const size_t type = narrowest_type(elements);
  const int64_t bytes = element_types.at(type).bytes;
  NumberWriter data(path.string() + ".bin");
  for (const int64_t element : elements) data.add(element, bytes);

  const size_t rows = lengths.empty() ? elements.size() : lengths.size();
  const auto length_of = [&](size_t row) { return lengths.empty() ? 1 : lengths[row]; };
  NumberWriter table(path.string() + ".idx");
  table.add(magic);
  table.add(1, 8);
  table.add(static_cast<int64_t>(type) + 1, 1);
  for (const int64_t number : {static_cast<int64_t>(rows), int64_t{2}}) table.add(number, 8);
  for (size_t row = 0; row < rows; ++row) table.add(length_of(row), 4);
  int64_t offset = 0;
  for (size_t row = 0; row < rows; offset += length_of(row++) * bytes) table.add(offset, 8);
  // All rows form one document.
  for (const int64_t boundary : {int64_t{0}, static_cast<int64_t>(rows)}) table.add(boundary, 8);
  data.publish();
  table.publish();
}

}  // namespace drawbar::data
