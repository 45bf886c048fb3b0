// Resharding: tensors are stored in the pieces that the saving ranks had, and read in those that the loading ranks
// want.
#pragma once

#include <deque>

#include "drawbar/safetensors.hpp"

namespace drawbar::checkpoint {

// The slot of a parameter's or a buffer's own values.
constexpr const char* values_slot = "values";

// The slot of the weights to evaluate and export, if the optimizer keeps them apart from the training weights.
constexpr const char* evaluation_slot = "evaluation";

// What the name of an optimizer's slot starts with.
constexpr std::string_view state_prefix = "state.";

// Consecutive elements of a box, in row-major order. The box is a rectangular part of one slot of a global tensor.
struct Piece {
  std::string tensor;
  std::string slot;
  std::vector<int64_t> offsets;  // the box's origin in the global tensor
  std::vector<int64_t> shape;
  int64_t first;         // the index of the first element within the box
  at::Tensor values;     // flat, and possibly offloaded to disk
  std::string schema{};  // set for a slot of optimizer state
};

// Writes the pieces as one safetensors file, whose metadata says where each belongs. Returns the file's checksum.
std::string write_pieces(const std::filesystem::path& file, const std::vector<Piece>& pieces);

// Returns the checksum that write_pieces would return, without writing a file.
std::string checksum_of_pieces(const std::vector<Piece>& pieces);

class PieceReader {
 public:
  // Adds a file that write_pieces has written.
  void add_pieces(const std::filesystem::path& file);

  // Adds an ordinary safetensors file. Each of its tensors counts as one piece that holds all its values.
  const SafetensorsFile& add_plain(const std::filesystem::path& file);

  // Adds a piece of another engine's checkpoint. `is_mapped` is as in ForeignCheckpoint.
  void add_in_memory(const Piece& piece, bool is_mapped, const std::filesystem::path& checkpoint);

  // The names of the slots of optimizer state that are stored for the tensor, without their prefix.
  std::vector<std::string> state_slots_of(const std::string& tensor) const;

  // Returns the schema of a stored slot, or nothing if there is no such slot.
  std::optional<std::string> schema_of(const std::string& tensor, const std::string& slot) const;

  // The schema of the optimizer state that is stored for the tensor, if there is any.
  std::optional<std::string> state_schema_of(const std::string& tensor) const;

  // Returns the slot to read for anything but a resume: the evaluation weights if there are any, and else the values.
  const char* final_slot_of(const std::string& tensor) const {
    return stored_.contains({tensor, evaluation_slot}) ? evaluation_slot : values_slot;
  }

  // The shape of the slot's box, for a tensor that is not stored in parts.
  std::optional<std::vector<int64_t>> shape_of(const std::string& tensor, const std::string& slot) const;

  // Returns the dtype of the tensor's stored values, or fp32 if it has none.
  at::ScalarType type_of(const std::string& tensor) const;

  // True if some stored piece has exactly the same box as `wanted`.
  bool holds(const Piece& wanted) const;

  // Fills `wanted.values`, converting to their dtype. Throws InputError if the files lack any element.
  void read(const Piece& wanted) const;

 private:
  struct Stored {
    Piece piece;  // its values come from `read`
    int64_t count;
    at::ScalarType type;
    std::function<at::Tensor(int64_t first, int64_t count)> read;
  };

  void add_from(const SafetensorsFile& file, const std::string& key, const Piece& piece);
  static int64_t copy_from_same_box(const Stored& stored, const Piece& wanted);
  static int64_t copy_from_other_box(const Stored& stored, const Piece& wanted);

  std::filesystem::path folder_;  // for messages
  std::deque<SafetensorsFile> files_;
  std::multimap<std::pair<std::string, std::string>, Stored> stored_;
};

}  // namespace drawbar::checkpoint
