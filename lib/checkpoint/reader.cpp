#include <ATen/ops/empty.h>

#include "checkpoint/model_pieces.hpp"
#include "checkpoint/run_folder.hpp"
#include "drawbar/checkpoint_reader.hpp"

namespace drawbar {

std::optional<std::filesystem::path> find_checkpoint(const std::filesystem::path& folder, const LoadOptions& options) {
  return checkpoint::RunFolder(folder).find(options.step, options.tag);
}

std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& folder) {
  return checkpoint::RunFolder(folder).list();
}

bool is_checkpoint(const std::filesystem::path& folder) { return checkpoint::RunFolder(folder).is_one_checkpoint(); }

CheckpointInfo read_checkpoint_info(const std::filesystem::path& folder) {
  const checkpoint::Manifest manifest = checkpoint::read_manifest(folder);
  uint64_t bytes = 0;
  for (const checkpoint::Manifest::File& file : manifest.files) bytes += file.bytes;
  return {{folder, manifest.steps, manifest.tag, manifest.user_json}, manifest.run, manifest.global_batch, bytes};
}

struct CheckpointWeights::Files : checkpoint::PieceReader {};

CheckpointWeights::CheckpointWeights(const std::filesystem::path& folder) : files_(std::make_shared<Files>()) {
  const checkpoint::Manifest manifest = checkpoint::read_manifest(folder);
  for (const checkpoint::StoredFile& file : checkpoint::files_of(folder, manifest)) {
    checkpoint::verify_file(file);
    files_->add_pieces(file.first);
  }
  for (const auto& tensor : manifest.tensors) {
    if (tensor.is_left_out) continue;
    entries_.push_back({tensor.names, tensor.shape, files_->type_of(tensor.names[0]), tensor.is_frozen});
  }
}

std::optional<std::string> CheckpointWeights::attachment(const std::string& name) const {
  auto found = checkpoint::read_attachments(*files_, {name});
  return found.empty() ? std::nullopt : std::optional(std::move(found[name]));
}

at::Tensor CheckpointWeights::read(const Entry& entry, at::ScalarType type) const {
  const at::Tensor values = at::empty({c10::multiply_integers(entry.shape)}, type);
  files_->read({entry.names.at(0), files_->final_slot_of(entry.names.at(0)), std::vector<int64_t>(entry.shape.size()),
                entry.shape, 0, values});
  return values.view(entry.shape);
}

}  // namespace drawbar
