#include "train/run_record.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "drawbar/util/checksum.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/world.hpp"

namespace drawbar::train {
namespace {

namespace fs = std::filesystem;
using util::Json;

// The ranks of a killed run take a moment to go. A file system without locks gives no protection.
std::shared_ptr<void> lock_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  std::shared_ptr<void> lock(nullptr, [descriptor](void* /*nothing*/) { close(descriptor); });
  if (descriptor < 0 || access(folder.c_str(), W_OK) != 0)
    throw InputError(folder.string() + ": cannot write to --out: " + (error ? error.message() : std::strerror(errno)) +
                     "; name another folder");
  for (int tries = 0; flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; ++tries) {
    if (tries == 200)
      throw InputError(folder.string() + ": another run is writing here; stop it, or name another --out");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return lock;
}

// Of a few samples, since all would take too long.
std::string fingerprint_of(const Samples& samples) {
  constexpr size_t probes = 64;
  util::Checksum checksum;
  for (size_t probe = 0; probe < probes; ++probe) {
    const std::vector<int64_t> tokens = samples.tokens_of(probe * samples.size() / probes);
    checksum.add(std::as_bytes(std::span(tokens)));
  }
  return checksum.text();
}

Json describe_run(const Request& request, const ModelSource& model, const Corpus& corpus) {
  return {{"model", as_hugging_face_config(model.shape)},
          {"context", model.context},
          {"seed", request.seed},
          {"keeps_order", request.keeps_order},
          {"samples", corpus.training.size()},
          {"fingerprint", fingerprint_of(corpus.training)}};
}

// Takes a JSON pointer into the record.
std::string label_of(const std::string& key) {
  static const std::map<std::string, std::string> labels{{"/context", "--context"},
                                                         {"/seed", "--seed"},
                                                         {"/keeps_order", "--no-shuffle"},
                                                         {"/samples", "the number of samples in --data"},
                                                         {"/fingerprint", "the text's fingerprint"}};
  return labels.contains(key) ? labels.at(key) : "the model's " + key.substr(key.rfind('/') + 1);
}

}  // namespace

Json run_of(const Checkpoint& saved) {
  const std::string what = saved.folder.string() + ": it was not saved by `drawbar train`: its record";
  Json run = util::parse_object(saved.user_json, what);
  if (!run["model"].is_object()) throw InputError(what + " names no model");
  return run;
}

Json with_tokenizer(Json run, const ModelSource& model) {
  if (!model.tokenizer->is_bytes())
    run.update({{"tokenizer", model.tokenizer->files()}, {"special_tokens", model.special_tokens}});
  return run;
}

RunOutput::RunOutput(const Request& request) {
  if (!request.out) return;
  if (rank() == 0) lock_ = lock_folder(*request.out);
  const std::optional<fs::path> found = find_checkpoint(*request.out, {.step = request.resume_from});
  if (!found) return;
  if (found == request.out)
    throw InputError(found->string() +
                     ": this is one checkpoint; give --out the folder around it, and --resume-from its step");
  if (!request.resumes && !request.resume_from)
    throw InputError(request.out->string() +
                     ": it holds the checkpoints of an earlier run; add --resume, or name another --out");
  saved_ = read_checkpoint_info(*found);
}

Json RunOutput::record_for(const Request& request, const ModelSource& model, const Corpus& corpus) const {
  constexpr int usual_keep = 3;
  Json run = describe_run(request, model, corpus);
  if (saved_) refuse_other_run(run);
  run["keep"] = request.keep.value_or(saved_ ? run_of(*saved_).value("keep", usual_keep) : usual_keep);
  return run;
}

void RunOutput::refuse_other_run(const Json& run) const {
  const Json earlier = run_of(*saved_).flatten();
  const Json now = run.flatten();
  for (const auto& [key, value] : now.items()) {
    if (earlier.value(key, Json()) == value) continue;
    throw InputError(saved_->folder.string() + ": it is of another run: " + label_of(key) + " was " +
                     util::show(earlier.value(key, Json())) + " and is now " + util::show(value) +
                     "; give the same again, or name another --out");
  }
}

}  // namespace drawbar::train
