#include "train/run_record.hpp"

#include "drawbar/util/checksum.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/world.hpp"

namespace drawbar::train {
namespace {

namespace fs = std::filesystem;
using util::Json;

// Returns a checksum of a few evenly spaced samples.
std::string fingerprint_of(const Samples& samples) {
  constexpr size_t probes = 64;
  util::Checksum checksum;
  for (size_t probe = 0; probe < probes; ++probe) {
    const std::vector<int64_t> tokens = samples.tokens_of(probe * samples.size() / probes);
    checksum.add(std::as_bytes(std::span(tokens)));
  }
  return checksum.text();
}

// Returns a checksum of all tokens, or null if reading them would delay the start by more than about a second.
Json checksum_of(const Tokens& tokens) {
  if (tokens.size() > size_t{1} << 28U) return nullptr;
  util::Checksum checksum;
  std::vector<int64_t> block;
  for (size_t first = 0; first < tokens.size(); first += block.size()) {
    block.resize(std::min(tokens.size() - first, size_t{1} << 16U));
    tokens.read(first, block);
    checksum.add(std::as_bytes(std::span(block)));
  }
  return checksum.text();
}

Json describe_run(const Request& request, const ModelSource& model, const Corpus& corpus) {
  return {{"model", as_hugging_face_config(model.shape)},
          {"context", model.context},
          {"seed", request.seed},
          {"keeps_order", request.keeps_order},
          {"samples", corpus.training.size()},
          {"fingerprint", fingerprint_of(corpus.training)},
          {"text_checksum", request.out ? checksum_of(corpus.training.source()) : nullptr}};
}

// Returns the user's name for an entry of the record, which `key` gives as a JSON pointer.
std::string label_of(const std::string& key) {
  static const std::map<std::string, std::string> labels{{"/context", "--context"},
                                                         {"/seed", "--seed"},
                                                         {"/keeps_order", "--no-shuffle"},
                                                         {"/samples", "the number of samples in --data"},
                                                         {"/fingerprint", "the text's fingerprint"},
                                                         {"/text_checksum", "the text's checksum"}};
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
  if (!model.companion_files.empty()) run["companion_files"] = model.companion_files;
  return run;
}

RunOutput::RunOutput(const Request& request) {
  if (!request.out) return;
  if (rank() == 0) lock_.emplace(*request.out, "--out");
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
  if (saved_) {
    refuse_other_run(run);
    refuse_other_tokenizer(request, model);
  }
  run["keep"] = request.keep.value_or(saved_ ? run_of(*saved_).value("keep", usual_keep) : usual_keep);
  return run;
}

void RunOutput::refuse_other_tokenizer(const Request& request, const ModelSource& model) const {
  const Json earlier = run_of(*saved_).value("tokenizer", Json());
  if (earlier.is_null() ? model.tokenizer->is_bytes() : earlier == Json(model.tokenizer->files())) return;
  throw InputError(saved_->folder.string() + ": it was trained with other tokenizer files than " + request.model +
                   " has; give the same --model again, or an export of this run");
}

void RunOutput::refuse_other_run(const Json& run) const {
  const Json earlier = run_of(*saved_).flatten();
  const Json now = run.flatten();
  for (const auto& [key, value] : now.items()) {
    // The first release saved no checksum.
    if (earlier.value(key, Json()) == value || (key == "/text_checksum" && !earlier.contains(key))) continue;
    throw InputError(saved_->folder.string() + ": it is of another run: " + label_of(key) + " was " +
                     util::show(earlier.value(key, Json())) + " and is now " + util::show(value) +
                     "; give the same again, or name another --out");
  }
}

}  // namespace drawbar::train
