#include "fuzz/targets.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include <fstream>
#include <iostream>

#include "checkpoint/manifest.hpp"
#include "checkpoint/pieces.hpp"
#include "config/settings.hpp"
#include "data/difficulty_index.hpp"
#include "drawbar/util/files.hpp"
#include "support/npy.hpp"
#include "support/vocabularies.hpp"
#include "text/json_lines.hpp"
#include "text/tokenizer.hpp"
#include "train/data_formats.hpp"
#include "train/model_source.hpp"

namespace drawbar::test {
namespace {

namespace fs = std::filesystem;

// This separates the files within one fuzzing input.
constexpr std::string_view divider = "\n==\n";

void expect(bool holds, const char* property) {
  if (!holds) throw std::logic_error(property);
}

fs::path written(const fs::path& file, const std::string& bytes) {
  std::ofstream(file, std::ios::binary) << bytes;
  return file;
}

std::string bytes_in(const fs::path& file) { return util::read_file(file, "seed", 1U << 20U); }

std::string take_part(std::string& bytes) {
  std::string part = bytes.substr(0, bytes.find(divider));
  bytes.erase(0, part.size() + divider.size());
  return part;
}

void parse_config(const std::string& bytes, const fs::path& /*folder*/) {
  const std::string resolved = config::resolve(Config::parse(bytes), 2).json;
  try {
    expect(config::resolve(Config::parse(resolved), 2).json == resolved, "a resolved config resolves to itself");
  } catch (const InputError& refusal) {
    expect(false, refusal.what());
  }
}

void parse_safetensors(const std::string& bytes, const fs::path& folder) {
  const SafetensorsFile file(written(folder / "tensors", bytes));
  for (const auto& [name, entry] : file.entries())
    expect(file.read(name).nbytes() <= bytes.size(), "a tensor is no larger than its file");
  checkpoint::PieceReader reader;
  reader.add_pieces(file.path());
  reader.read({"w", checkpoint::values_slot, {1, 1}, {2, 3}, 1, at::zeros({5})});
}

// The manifest gets a valid checksum, since otherwise no mutation would reach the parser.
void parse_manifest(const std::string& bytes, const fs::path& folder) {
  written(folder / checkpoint::manifest_name,
          R"({"checksum": ")" + util::Checksum().add(bytes).text() + "\",\n" + bytes);
  const checkpoint::Manifest manifest = checkpoint::read_manifest(folder);
  expect(manifest.steps >= 0 && manifest.global_batch > 0, "a manifest's counters are usable");
  for (const auto& file : manifest.frozen_files)
    expect(!fs::path(checkpoint::frozen_file_name(file.checksum)).has_parent_path(), "a manifest names no path");
}

void parse_index(const std::string& bytes, const fs::path& folder) {
  std::string rest = bytes;
  for (const char* name : {"samples.idx", "samples.bin", "values.idx", "values.bin"})
    written(folder / name, take_part(rest));
  const data::DifficultyIndex index(
      {.name = "", .origin = "", .index_to_sample = folder / "samples", .index_to_metric = folder / "values"}, 4);
  expect(index.admitted_by(index.easiest()) >= 0 && index.admitted_by(INT64_MAX) == 4, "the hardest admits all");
  for (int64_t place = 0; place < 4; ++place) expect(index.sample_at(place) < 4, "a sample is one of the dataset");
}

void parse_tokenizer(const std::string& bytes, const fs::path& /*folder*/) {
  util::require_utf8(bytes, "input");
  std::string rest = bytes;
  const std::string sentence = take_part(rest);
  const std::string first = take_part(rest);
  const text::Tokenizer tokenizer(rest.empty() ? text::TokenizerFiles{{"tokenizer.json", first}}
                                               : text::TokenizerFiles{{"vocab.json", first}, {"merges.txt", rest}});
  for (const text::Token token : tokenizer.encode(sentence)) expect(token < tokenizer.size(), "a token has a spelling");
}

void parse_model(const std::string& bytes, const fs::path& folder) {
  std::string rest = bytes;
  for (const char* name : {"config.json", "model.safetensors.index.json"}) written(folder / name, take_part(rest));
  const train::ModelSource model = train::read_model(folder);
  expect(model.shape.width % model.shape.heads == 0, "the heads divide the width");
  for (const fs::path& file : model.weights) expect(file.parent_path() == folder, "the weights lie in the folder");
}

void parse_json_lines(const std::string& bytes, const fs::path& /*folder*/) {
  static const text::Tokenizer tokenizer(sheep_tokenizer(true));
  text::for_each_json_line(util::decode_text(bytes, "input"), "input", "text", [](std::string_view document) {
    const std::vector<text::Token> tokens = tokenizer.encode(document);
    expect(tokenizer.decode(std::vector<int64_t>(tokens.begin(), tokens.end())) == document,
           "decoding undoes encoding");
  });
}

const std::vector<std::string>& config_seeds() {
  static const std::vector<std::string> seeds{
      R"({"train_batch_size": 8, /* note */ "fp16": {"enabled": true, "loss_scale": 0}, "gradient_clipping": "auto",
          "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "betas": [0.9, 0.99]}}, "amp": {"enabled": false},
          "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": [1, 2]}}, "moe": {"num_experts": 4, "k": 2},
          "zero_optimization": {"stage": 3, "reduce_bucket_size": 5e8, "offload_param": {"device": "cpu"},
          "offload_optimizer": {"device": "nvme", "nvme_path": "/disk"}}, "aio": {"block_size": 4096},})",
      "# Hjson\r\ntrain_micro_batch_size_per_gpu: 2\r\ncsv_monitor: {enabled: true\njob_name: '''\n a\n b'''}\n"
      "curriculum_learning: {enabled: true, curriculum_type: 'seqlen', min_difficulty: 1, max_difficulty: 5\n"
      "schedule_type: fixed_discrete\nschedule_config: {difficulty: [1, 5], max_step: [2]}}",
      R"({train_batch_size: 2, data_efficiency: {data_sampling: {curriculum_learning: {enabled: true,
          curriculum_metrics: {m: {min_difficulty: 1, max_difficulty: 9, difficulty_type: "value", schedule_type: "custom",
          clustering_type: "schedule_based", index_to_sample_path: "s", index_to_metric_path: "\u00e9"}}}}}})"};
  return seeds;
}

std::string index_seed(const fs::path& folder) {
  data::write_index_file(folder / "samples", std::vector<int64_t>{2, 0, 3, 1}, std::vector<int64_t>{1, 3});
  data::write_index_file(folder / "values", std::vector<int64_t>{-5, 300});
  std::string seed;
  for (const char* name : {"samples.idx", "samples.bin", "values.idx", "values.bin"})
    seed += bytes_in(folder / name).append(divider);
  return seed;
}

void parse_npy(const std::string& bytes, const fs::path& /*folder*/) {
  const std::optional<train::TokenLayout> layout = train::read_npy_header(bytes, "tokens.npy");
  expect(!layout || (layout->offset <= bytes.size() && (bytes.size() - layout->offset) % layout->width == 0),
         "the array fills the file");
}

}  // namespace

std::map<std::string, FuzzTarget> fuzz_targets(const fs::path& source, const fs::path& folder) {
  checkpoint::write_pieces(folder / "tensors", {{"w", checkpoint::values_slot, {0, 0}, {3, 4}, 0, at::arange(7.0)},
                                                {"w", checkpoint::values_slot, {0, 0}, {3, 4}, 7, at::arange(5.0)}});
  const std::string manifest = bytes_in(source / "tests/fixtures/checkpoint-1/000001-step-1/manifest.json");
  const std::string second = bytes_in(source / "tests/fixtures/checkpoint-2/000001-step-0/manifest.json");
  const std::string sentence = "we'll see 12 sheep<|endoftext|> é\n  " + std::string(divider);
  text::TokenizerFiles files = sheep_tokenizer(false);
  return {{"config", {parse_config, config_seeds()}},
          {"safetensors", {parse_safetensors, {bytes_in(folder / "tensors")}}},
          {"manifest",
           {parse_manifest, {manifest.substr(manifest.find(",\n") + 2), second.substr(second.find(",\n") + 2)}}},
          {"index", {parse_index, {index_seed(folder)}}},
          {"tokenizer",
           {parse_tokenizer,
            {sentence + sheep_tokenizer(true)["tokenizer.json"],
             sentence + files["vocab.json"].append(divider) + files["merges.txt"]}}},
          {"model",
           {parse_model,
            {R"({"n_layer": 1, "n_head": 2, "n_embd": 8, "n_positions": 4, "vocab_size": 9, "eos_token_id": 8})" +
             std::string(divider) + R"({"weight_map": {"wte.weight": "a.safetensors"}})"}}},
          {"npy", {parse_npy, {npy_bytes("<u2", "(2, 3)", "abcdefghijkl")}}},
          {"json_lines",
           {parse_json_lines,
            {R"({"text": "it's 日本語 \ud83d\ude00\t sheep 42<|endoftext|>", "n": [1]})"
             "\r\n"}}}};
}

bool run_target(const FuzzTarget& target, const std::string& bytes, const fs::path& folder) {
  std::cerr.setstate(std::ios::failbit);
  const auto speak_again = c10::make_scope_exit([] { std::cerr.clear(); });
  try {
    target.parse(bytes, folder);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace drawbar::test
