#include "drawbar/safetensors.hpp"
#include "support/runs.hpp"
#include "support/vocabularies.hpp"

namespace drawbar::test::pretrained_test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

void write_sheep_job(const Scratch& scratch) {
  scratch.write("fresh/config.json", R"({"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 12, "vocab_size": 263,
                                         "resid_pdrop": 0.1, "eos_token_id": 262, "bos_token_id": 97})");
  for (const auto& [name, content] : sheep_tokenizer(true)) scratch.write("fresh/" + name, content);
  std::string lines;
  for (int i = 0; i < 200; ++i) lines += "{\"text\": \"a sheep fell\"}\n";
  scratch.write("lines.jsonl", lines);
}

// Every other tensor goes to each of two files.
void write_in_two_files(const Scratch& scratch, const std::string& folder, at::ScalarType type, bool is_stored_so) {
  const SafetensorsFile source(scratch / "model/model.safetensors");
  fs::copy(scratch / "fresh", scratch / folder);
  json places;
  for (const size_t half : {0U, 1U}) {
    const std::string file = "part-" + std::to_string(half) + ".safetensors";
    std::vector<SafetensorsWriter::Heading> headings;
    for (size_t i = 0; const auto& [name, entry] : source.entries()) {
      if (i++ % 2 == half) headings.push_back({name, is_stored_so ? type : at::kFloat, entry.shape});
    }
    SafetensorsWriter writer(scratch / folder / file, headings, {});
    for (const auto& heading : headings) {
      writer.append(source.read(heading.name).to(type).to(heading.type));
      places[heading.name] = file;
    }
    writer.publish();
  }
  scratch.write(folder + "/model.safetensors.index.json", json{{"weight_map", places}}.dump());
}

TEST_CASE("a model with a tokenizer is trained on JSON lines, exported, sampled and trained further") {
  const Scratch scratch;
  write_sheep_job(scratch);
  const Metrics metrics = train(scratch, "--model fresh --data lines.jsonl --steps 150 --lr 0.02 --out run");
  REQUIRE(metrics.back()["val_loss"] < 0.1);
  REQUIRE(scratch.run("mv fresh away && drawbar export run model && mv away fresh").status == 0);
  CHECK(read_text(scratch / "model/tokenizer.json") == read_text(scratch / "fresh/tokenizer.json"));
  CHECK(json::parse(read_text(scratch / "model/config.json"))["eos_token_id"] == end_token);
  CHECK(json::parse(read_text(scratch / "model/config.json"))["bos_token_id"].is_null());

  const auto sampled = [&](const std::string& flags) {
    return scratch.run("drawbar sample model --prompt a " + flags).out;
  };
  CHECK(sampled("--temperature 0") == "a sheep fell\n");
  CHECK(sampled("--temperature 0 --tokens 1") == "a sheep\n");
  CHECK(sampled("--temperature 100 --top-k 1") == "a sheep fell\n");
  const std::string wild = sampled("--temperature 100 --top-k 0 --seed 1");
  CHECK(wild == sampled("--temperature 100 --top-k 0 --seed 1"));
  CHECK(wild != sampled("--temperature 100 --top-k 0 --seed 2"));

  const auto first_step_of = [&](const std::string& model) {
    return train(scratch, "--data lines.jsonl --steps 1 --no-eval --set scheduler.type=constant --model " + model)[0];
  };
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    const std::string name = c10::toString(type);
    write_in_two_files(scratch, name, type, true);
    write_in_two_files(scratch, name + "-rounded", type, false);
    const json step = first_step_of(name);
    CHECK(step["loss"] == first_step_of(name + "-rounded")["loss"]);
    CHECK(step["loss"] < 0.5);
    CHECK(step["lr"] == 5e-5);
  }
}

TEST_CASE("each JSON line is a document that ends in the model's end-of-text token") {
  const Scratch scratch;
  write_sheep_job(scratch);
  scratch.write("few.jsonl", "\xEF\xBB\xBF{\"body\": \" sheep\\n\"}\r\n\r\n{\"n\": [1], \"body\": \"\\u00e9\"}");
  REQUIRE(scratch.run("drawbar tokenize --model fresh --data few.jsonl --text-field body --out few.bin").status == 0);
  const std::array<uint16_t, 6> expected{sheep_token, '\n', end_token, 0xC3, 0xA9, end_token};
  CHECK(read_text(scratch / "few.bin") == std::string(reinterpret_cast<const char*>(expected.data()), 12));
}

TEST_CASE("a text gives the same tokens alone and as a folder's only file, and several texts get separators") {
  const Scratch scratch;
  write_sheep_job(scratch);
  const auto tokens_of = [&](const std::string& path) {
    REQUIRE(scratch.run("rm -f t.bin; drawbar tokenize --model fresh --out t.bin --data " + path).status == 0);
    return read_text(scratch / "t.bin");
  };
  scratch.write("texts/a.txt", "a sheep");
  const std::string alone = tokens_of("texts/a.txt");
  CHECK(tokens_of("texts") == alone);
  scratch.write("texts/b.txt", "a sheep");
  const std::string end{static_cast<char>(end_token % 256), static_cast<char>(end_token / 256)};
  CHECK(tokens_of("texts") == alone + end + alone + end);
}

TEST_CASE("models and texts that cannot be used are refused with the reason") {
  const Scratch scratch;
  write_sheep_job(scratch);
  for (const char* folder : {"pickled", "escaping", "gpt2"}) fs::copy(scratch / "fresh", scratch / folder);
  scratch.write("pickled/pytorch_model.bin", "");
  scratch.write("escaping/model.safetensors.index.json", R"({"weight_map": {"wte.weight": "../x.safetensors"}})");
  scratch.write("other.jsonl", "{\"text\": \"\"}\n{\"body\": \"x\"}");
  scratch.write("cut.jsonl", "{\"text\": \"a");
  scratch.write("latin.txt", "a\nb\xE9 c");
  for (const auto& [arguments, message] : std::vector<std::pair<std::string, std::string>>{
           {"train --model pickled", "pytorch_model.bin: Drawbar reads only safetensors"},
           {"train --model gpt2", "write ./gpt2 for the folder"},
           {"tokenize --data lines.jsonl --out absent/x.bin", "in a folder that exists"},
           {"train --model escaping", "is no name of a safetensors file in this folder"},
           {"train --model fresh --data other.jsonl", R"(other.jsonl:2: this line has no "text"; give --text-field)"},
           {"train --model fresh --data cut.jsonl", "cut.jsonl:1: this line is not a JSON object"},
           {"train --model fresh --data latin.txt", "latin.txt:2: this is not UTF-8"},
           {"tokenize --data lines.jsonl --out lines.jsonl", "give --out a new file"},
           {"sample fresh --prompt a", "it holds no weights"},
           {"sample fresh --prompt a --temperature nan", "write a number of 0 or more"}}) {
    const Result result = scratch.run("drawbar " + arguments);
    CHECK_MESSAGE(result.status == 2, arguments);
    CHECK(result.err == has(message));
  }
}

TEST_CASE("the sizes and special tokens in a model's folder are either honoured or refused") {
  const Scratch scratch;
  write_sheep_job(scratch);
  const auto tokenize = [&] {
    return scratch.run("rm -f out.bin && drawbar tokenize --model fresh --data one.jsonl --out out.bin && cat out.bin");
  };
  scratch.write("one.jsonl", R"({"text": "<u> sheep"})");
  scratch.write("fresh/config.json", R"({"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16,
                                         "max_position_embeddings": 12, "vocab_size": 265})");
  scratch.write("fresh/tokenizer_config.json", R"({"eos_token": "<end>",
      "added_tokens_decoder": {"263": {"content": "<u>"}, "264": {"content": "<end>"}}})");
  const std::array<uint16_t, 3> expected{263, sheep_token, 264};
  CHECK(tokenize().out == std::string(reinterpret_cast<const char*>(expected.data()), 6));

  scratch.write("fresh/chat_template.jinja", "{{ messages }}");
  scratch.write("fresh/additional_chat_templates/tools.jinja", "{{ tools }}");
  const Result trained = scratch.run("drawbar train --model fresh --data lines.jsonl --steps 1 --out run");
  // Two tables, a block of 12 w^2 + 13 w, and the last norm.
  CHECK(trained.err == has(std::to_string((277 * 16) + (12 * 16 * 16) + (13 * 16) + 32) + " parameters"));
  CHECK(trained.err == has("fresh has no weights"));
  CHECK(
      scratch.run("drawbar export run model && cat model/chat_template.jinja model/additional_chat_templates/*").out ==
      "{{ messages }}{{ tools }}");
  CHECK(scratch.run("echo >> fresh/tokenizer.json && drawbar train --model fresh --data lines.jsonl --out run --resume")
            .err == has("other tokenizer files"));

  json file = json::parse(read_text(scratch / "fresh/tokenizer.json"));
  file["post_processor"] = json::parse(R"({"type": "TemplateProcessing", "single": [{"Sequence": {"id": "A"}}]})");
  scratch.write("fresh/tokenizer.json", file.dump());
  CHECK(tokenize().status == 0);
  file["post_processor"]["single"].push_back({{"SpecialToken", {{"id", "<end>"}}}});
  scratch.write("fresh/tokenizer.json", file.dump());
  CHECK(tokenize().err == has(R"("post_processor" is "TemplateProcessing")"));

  const SafetensorsFile source(scratch / "model/model.safetensors");
  for (const int factor : {1, 2}) {
    std::vector<SafetensorsWriter::Heading> headings{{"lm_head.weight", at::kFloat, {265, 16}}};
    for (const auto& [name, entry] : source.entries()) headings.push_back({name, entry.type, entry.shape});
    scratch.run("mkdir -p headed && cp model/*.json headed");
    SafetensorsWriter writer(scratch / "headed/model.safetensors", headings, {});
    writer.append(source.read("transformer.wte.weight").mul(factor));
    for (const auto& [name, entry] : source.entries()) writer.append(source.read(name));
    writer.publish();
    CHECK(scratch.run("drawbar sample headed --prompt a --tokens 1").status == (factor == 1 ? 0 : 2));
  }
}

TEST_CASE("command-line flags and the step count fill in a config's auto values") {
  const Scratch scratch;
  scratch.write("c.json", R"({train_batch_size: "auto", gradient_accumulation_steps: "auto",
      optimizer: {type: "AdamW", params: {lr: "auto"}}, scheduler: {type: "WarmupDecayLR",
      params: {warmup_max_lr: "auto", warmup_num_steps: "auto", total_num_steps: "auto"}}})");
  const json resolved =
      json::parse(scratch.run("drawbar check c.json --ranks 2 --lr 0.25 --batch 24 --micro-batch 4 --steps 200").out);
  CHECK(resolved["gradient_accumulation_steps"] == 3);
  CHECK(resolved["scheduler"]["params"]["warmup_max_lr"] == 0.25);
  CHECK(resolved["scheduler"]["params"]["warmup_num_steps"] == 10);
  CHECK(resolved["scheduler"]["params"]["total_num_steps"] == 200);
  CHECK(scratch.run("drawbar check c.json --lr 1 --set scheduler.params.warmup_max_lr=2").err ==
        has("--lr would do nothing"));

  scratch.write("d.json", R"({scheduler: {type: "WarmupDecayLR", params: {total_num_steps: 5000}}})");
  const json cut = json::parse(scratch.run("drawbar check d.json --model small --lr 0.25 --micro-batch 2").out);
  CHECK(cut["scheduler"]["params"]["warmup_max_lr"] == 0.25);
  CHECK(cut["gradient_accumulation_steps"] == 6);
}

}  // namespace
}  // namespace drawbar::test::pretrained_test
