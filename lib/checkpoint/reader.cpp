#include <ATen/ops/empty.h>

#include <iomanip>

#include "checkpoint/decoupled_save.hpp"
#include "checkpoint/foreign.hpp"
#include "checkpoint/model_pieces.hpp"
#include "checkpoint/run_folder.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar {
namespace {

namespace fs = std::filesystem;

CheckpointInfo info_of(const fs::path& folder, const checkpoint::Manifest& manifest) {
  uint64_t bytes = 0;
  for (const checkpoint::Manifest::File& file : manifest.files) bytes += file.bytes;
  return {{folder, manifest.steps, manifest.tag, manifest.user_json},
          manifest.run,
          manifest.global_batch,
          bytes,
          manifest.skipped_steps,
          manifest.precision,
          manifest.precision_state};
}

// A name from a file must not send control characters to the terminal.
std::string printable(const std::string& name) {
  return std::ranges::any_of(name, [](unsigned char letter) { return letter < ' '; }) ? util::quote(name) : name;
}

}  // namespace

std::optional<fs::path> find_checkpoint(const fs::path& folder, const LoadOptions& options) {
  checkpoint::DecoupledSave::wait_for_all_in(folder);
  return checkpoint::RunFolder(folder).find(options.step, options.tag);
}

std::vector<fs::path> list_checkpoints(const fs::path& folder) { return checkpoint::RunFolder(folder).list(); }

bool is_checkpoint(const fs::path& folder) { return checkpoint::is_one_checkpoint(folder); }

bool is_checkpoint_of_deepspeed(const fs::path& folder) { return checkpoint::is_of_deepspeed(folder); }

std::optional<int64_t> step_of_checkpoint(const fs::path& folder) { return checkpoint::step_of(folder); }

bool belongs_to_checkpoints(const fs::path& entry) { return checkpoint::belongs_to_run(entry); }

CheckpointInfo read_checkpoint_info(const fs::path& folder) {
  return info_of(folder, checkpoint::read_manifest(folder));
}

struct CheckpointWeights::Files : checkpoint::PieceReader {
  checkpoint::Manifest manifest;

  at::Tensor read_flat(const Entry& entry, const std::string& slot, at::ScalarType type, int64_t first,
                       int64_t count) const {
    at::Tensor values = at::empty({count}, type);
    read({entry.names.at(0), slot, std::vector<int64_t>(entry.shape.size()), entry.shape, first, values});
    return values;
  }
};

CheckpointWeights::CheckpointWeights(const fs::path& folder) : files_(std::make_shared<Files>()) {
  files_->manifest = checkpoint::read_manifest(folder);
  info_ = info_of(folder, files_->manifest);
  for (const checkpoint::StoredFile& file : checkpoint::files_of(folder, files_->manifest)) {
    checkpoint::verify_file(file);
    files_->add_pieces(file.first);
  }
  list_entries();
}

CheckpointWeights::CheckpointWeights(const ForeignCheckpoint& foreign)
    : files_(std::make_shared<Files>()), info_(foreign.info) {
  files_->manifest = checkpoint::manifest_of(foreign);
  checkpoint::add_foreign(*files_, foreign);
  list_entries();
}

void CheckpointWeights::list_entries() {
  for (const checkpoint::Manifest::Tensor& tensor : files_->manifest.tensors) {
    const std::string& name = tensor.names.at(0);
    if (tensor.is_left_out) {
      left_out_.push_back(name);
      continue;
    }
    entries_.push_back({tensor.names, tensor.shape, files_->type_of(name), tensor.is_frozen,
                        files_->state_schema_of(name).value_or(""), files_->state_slots_of(name),
                        checkpoint::read_missed_updates(*files_, name), tensor.is_packed});
  }
}

std::optional<std::string> CheckpointWeights::attachment(const std::string& name) const {
  auto found = checkpoint::read_attachments(*files_, {name});
  return found.empty() ? std::nullopt : std::optional(std::move(found[name]));
}

at::Tensor CheckpointWeights::read(const Entry& entry, at::ScalarType type) const {
  return read_part(entry, type, 0, c10::multiply_integers(entry.shape)).view(entry.shape);
}

at::Tensor CheckpointWeights::read_part(const Entry& entry, at::ScalarType type, int64_t first, int64_t count) const {
  return files_->read_flat(entry, files_->final_slot_of(entry.names.at(0)), type, first, count);
}

at::Tensor CheckpointWeights::read_state(const Entry& entry, const std::string& slot) const {
  const std::string stored = std::string(checkpoint::state_prefix) + slot;
  return files_->read_flat(entry, stored, at::kFloat, 0, c10::multiply_integers(entry.shape)).view(entry.shape);
}

std::string CheckpointWeights::describe() const {
  std::ostringstream text;
  text << "folder: " << info_.folder.string() << "\nstep: " << info_.step << "\nskipped steps: " << info_.skipped_steps
       << '\n';
  if (info_.global_batch_size > 0) text << "global batch: " << info_.global_batch_size << '\n';
  const util::Json precision = util::parse_object(info_.precision, "the checkpoint's precision")["type"];
  if (precision == "fp16" && !info_.precision_state.empty()) text << "loss scale: " << info_.precision_state[0] << '\n';
  size_t width = 0;
  for (const Entry& entry : entries_) width = std::max(width, entry.names[0].size());
  text << "tensors:\n" << std::left;
  for (const Entry& entry : entries_) {
    text << "  " << std::setw(static_cast<int>(width) + 2) << printable(entry.names[0]) << std::setw(10)
         << c10::getDtypeNames(entry.type).first << util::show(entry.shape) << (entry.is_frozen ? "  frozen" : "");
    if (!entry.slots.empty()) text << "  with " << printable(util::listed(entry.slots));
    if (entry.names.size() > 1) text << "  tied to " << printable(util::listed(std::span(entry.names).subspan(1)));
    text << '\n';
  }
  for (const std::string& name : left_out_) text << "  " << printable(name) << "  frozen, and left out\n";
  return text.str();
}

}  // namespace drawbar
