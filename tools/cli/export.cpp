#include "cli/commands.hpp"
#include "drawbar/checkpoint_reader.hpp"
#include "drawbar/error.hpp"
#include "drawbar/util/json.hpp"
#include "train/folder_lock.hpp"

namespace drawbar::cli {
namespace {

namespace fs = std::filesystem;

bool is_of_trained_gpt(const fs::path& source) {
  const util::Json record = util::Json::parse(read_checkpoint_info(source).user_json, nullptr, false);
  return record.is_object() && record.contains("model") && record.contains("fingerprint");
}

void export_checkpoint(const fs::path& source, const ExportRequest& request) {
  if (request.format == "deepspeed" || is_checkpoint_of_deepspeed(source))
    go_on_in_python({request.format, source, request.folder, request.type});
  const std::map<std::string, at::ScalarType> types{
      {"float32", at::kFloat}, {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}};
  if (is_of_trained_gpt(source)) return export_trained_gpt(source, request.folder, types.at(request.type));
  const CheckpointWeights weights(source);
  const train::FolderLock lock(request.folder, "OUT");
  export_weights(weights, request.folder, types.at(request.type));
}

}  // namespace

int export_model(const ExportRequest& request) {
  if (request.format == "deepspeed" && request.type != "float32")
    throw InputError("DeepSpeed resumes from fp32 master weights; leave --dtype out with --format deepspeed");
  // A run that is still going may remove the checkpoint meanwhile.
  for (int tries_left = 20;; --tries_left) {
    const fs::path source = chosen_checkpoint(request);
    try {
      export_checkpoint(source, request);
      return 0;
    } catch (const InputError&) {
      if (fs::exists(source)) throw;
      if (tries_left == 0)
        throw Error(request.run.string() + ": the run removes its checkpoints too soon to read one; have it keep more");
    }
  }
}

}  // namespace drawbar::cli
