// Resharding: tensors are stored in the pieces that the saving ranks had, and read in those that the loading ranks
// want.
#pragma once

#include <deque>

#include "drawbar/safetensors.hpp"

namespace drawbar::checkpoint {

// The slot of a parameter's or a buffer's own values.
constexpr const char* values_slot = "values";

// The slot of the weights to evaluate and export, if the optimizer has others than it trains.
constexpr const char* evaluation_slot = "evaluation";

// What the name of an optimizer's slot starts with.
constexpr std::string_view state_prefix = "state.";

// Consecutive elements of a box, in row-major order. The box is a rectangular part of one slot of a global tensor.
struct Piece {
  std::string tensor;
  std::string slot;
  std::vector<int64_t> offsets;  // of the box
  std::vector<int64_t> shape;
  int64_t first;         // within the box
  at::Tensor values;     // flat, and perhaps on a disk
  std::string schema{};  // of an optimizer's slot
};

// As one safetensors file, whose metadata says where each belongs. Returns its checksum.
std::string write_pieces(const std::filesystem::path& file, const std::vector<Piece>& pieces);

// What that would return.
std::string checksum_of_pieces(const std::vector<Piece>& pieces);

class PieceReader {
 public:
  // A file from write_pieces.
  void add_pieces(const std::filesystem::path& file);

  // A plain file, whose tensors count as whole pieces of their values.
  const SafetensorsFile& add_plain(const std::filesystem::path& file);

  // Nothing if there is no such slot.
  std::optional<std::string> schema_of(const std::string& tensor, const std::string& slot) const;

  // The schema of the optimizer state that is stored for the tensor, if there is any.
  std::optional<std::string> state_schema_of(const std::string& tensor) const;

  // The slot with the tensor's weights for any use but going on with the run.
  const char* final_slot_of(const std::string& tensor) const {
    return stored_.contains({tensor, evaluation_slot}) ? evaluation_slot : values_slot;
  }

  // The shape of the slot's box, for a tensor that is not stored in parts.
  std::optional<std::vector<int64_t>> shape_of(const std::string& tensor, const std::string& slot) const;

  // Of the tensor's values; fp32 if it has none.
  at::ScalarType type_of(const std::string& tensor) const;

  // Whether one stored piece is of that very box.
  bool holds(const Piece& wanted) const;

  // Fills `wanted.values`, in their own type. Throws InputError if the files lack any.
  void read(const Piece& wanted) const;

 private:
  struct Stored {
    Piece piece;  // without values
    int64_t count;
    const SafetensorsFile* file;
    std::string key;
  };

  static int64_t copy_from_same_box(const Stored& stored, const Piece& wanted);
  static int64_t copy_from_other_box(const Stored& stored, const Piece& wanted);

  std::deque<SafetensorsFile> files_;
  std::multimap<std::pair<std::string, std::string>, Stored> stored_;
};

}  // namespace drawbar::checkpoint
