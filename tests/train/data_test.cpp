#include "data/index_file.hpp"
#include "support/npy.hpp"
#include "support/runs.hpp"

namespace drawbar::test::data_test {
namespace {

std::vector<int> column(const Metrics& metrics, const char* key) {
  std::vector<int> values;
  for (const auto& line : metrics) values.push_back(line[key]);
  return values;
}

TEST_CASE("a length curriculum in either config format keeps the start of each sample") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const std::string schedule =
      "min_difficulty: 4, max_difficulty: 16, schedule_type: 'fixed_linear', "
      "schedule_config: {total_curriculum_step: 6, difficulty_step: 4}";
  scratch.write("legacy.json", "train_batch_size: 2, curriculum_learning: {enabled: true, curriculum_type: 'seqlen', " +
                                   schedule + "}");
  scratch.write(
      "new.json",
      "train_batch_size: 2, data_efficiency: {data_sampling: {curriculum_learning: {enabled: true, curriculum_metrics: "
      "{seqlen_truncate: {difficulty_type: 'value', clustering_type: 'single_cluster', " +
          schedule + "}}}}}");
  const std::string text = read_text(scratch / "text.txt");
  // The same two samples, which now differ after their first 5 tokens.
  scratch.write("other.txt",
                text.substr(0, 5) + std::string(8, '?') + text.substr(13, 5) + std::string(8, '?') + text.substr(26));
  const std::string arguments = " --model tiny --ranks 2 --steps 6 --no-shuffle --data ";
  const Metrics other = train(scratch, "legacy.json" + arguments + "other.txt");
  for (const std::string config : {"legacy.json", "new.json"}) {
    scratch.write("resolved.json", scratch.run("drawbar check --strict --ranks 2 " + config).out);
    const Metrics metrics = train(scratch, "resolved.json" + arguments + "text.txt");
    CHECK(column(metrics, "seqlen") == std::vector{4, 8, 8, 12, 12, 13});
    check_same_course(metrics, other, 1e-12);
  }
}

TEST_CASE("a folder of texts, and token files of both widths, train the same as the single text") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const std::string text = read_text(scratch / "text.txt");
  for (const size_t width : {2U, 4U}) {
    std::string bytes;
    for (const char token : text) bytes += token + std::string(width - 1, '\0');
    scratch.write(std::to_string(width) + ".bin", bytes);
    scratch.write(std::to_string(width) + ".tokens", bytes);
  }
  // More files than stay mapped, and samples that span several.
  for (size_t file = 0; file < text.size() / 2; ++file)
    scratch.write("texts/" + std::to_string(file / 1000) + "/" + std::to_string(1000 + (file % 1000)),
                  text.substr(2 * file, 2));
  scratch.write("texts/.git/config", "not text to learn");
  scratch.write("texts/empty.txt", "");
  const std::string arguments = "--model tiny --steps 5 --data ";
  const Metrics expected = train(scratch, arguments + "text.txt");
  for (const std::string data : {"texts", "2.bin", "4.bin", "4.tokens --token-type uint32"}) {
    CAPTURE(data);
    check_same_course(train(scratch, arguments + data), expected, 1e-12);
  }

  const auto refusal = [&](const std::string& data) {
    const Result result = scratch.run("drawbar train " + arguments + data);
    CHECK(result.status == 2);
    return result.err;
  };
  CHECK(refusal("2.bin --token-type uint32") == has("2.bin: --data holds the token 2097200 at place 0"));
  CHECK(refusal(".") == has("2.bin: a folder for --data holds only text"));
  CHECK(refusal("texts --metrics texts/m.jsonl") == has("would become part of the text"));
  for (const auto& [file, bytes] : {std::pair{"2.bin", 999U}, {"4.bin", 998U}}) {
    std::filesystem::resize_file(scratch / file, bytes);
    CHECK(refusal(file) == has("cut short"));
  }
}

TEST_CASE("each data format of one text gives the same tokens, and unsupported formats are refused by name") {
  const Scratch scratch;
  const auto widened = [](size_t width, const std::string& text = "sheep") {
    std::string bytes;
    for (const char token : text) bytes += token + std::string(width - 1, '\0');
    return bytes;
  };
  const auto tokenize = [&](const std::string& data) {
    return scratch.run("rm -f out.bin && drawbar tokenize --data " + data + " --out out.bin && cat out.bin");
  };
  scratch.write("wide.bin", widened(8));
  scratch.write("long.npy", npy_bytes("<i8", "(5,)", widened(8)));
  scratch.write("bytes.npy", npy_bytes("|u1", "(1, 5)", widened(1)));
  scratch.write("utf16.txt", "\xFF\xFE" + widened(2));
  scratch.write("linked/a.txt", "sh");
  scratch.write("elsewhere/b.txt", "eep");
  std::filesystem::create_symlink("../elsewhere", scratch / "linked/more");
  for (const std::string data : {"wide.bin", "long.npy", "bytes.npy", "utf16.txt", "linked"})
    CHECK_MESSAGE(tokenize(data).out == widened(2), data);

  scratch.write("lines/train.json", "{\"text\": \"sheep\"}\n");
  CHECK(tokenize("lines").out == widened(2, "sheep\n"));
  scratch.write("sources/package.json", "{}");
  CHECK(tokenize("sources").err == has("package.json: it is not JSON lines"));

  scratch.run("gzip -c linked/a.txt > a.gz && tar -cf a.tar linked/a.txt && ln -s . elsewhere/loop");
  scratch.write("floats.npy", npy_bytes("<f4", "(5,)", widened(4)));
  scratch.write("short.npy", npy_bytes("<u2", "(6,)", widened(2)));
  scratch.write("negative.npy", npy_bytes("|i1", "(1,)", "\x9C"));
  for (const auto& [data, message] : {std::pair{"a.gz", "unpack it with gunzip"},
                                      {"a.tar", "a tar archive"},
                                      {"floats.npy", "holds no little-endian integers"},
                                      {"short.npy", "is cut short"},
                                      {"negative.npy", "the token -100"},
                                      {"elsewhere", "leads to a folder that holds it"}}) {
    const Result result = tokenize(data);
    CHECK(result.status == 2);
    CHECK(result.err == has(message));
  }
}

TEST_CASE("drawbar analyze measures the samples that train uses, and its index drives a curriculum") {
  const Scratch scratch;
  write_tiny_job(scratch);
  const std::string text = read_text(scratch / "text.txt");
  const Result result = scratch.run("drawbar analyze --model tiny --data text.txt --out index");
  REQUIRE_MESSAGE(result.status == 0, result.err);
  const data::IndexFile lengths(scratch / "index/length/length_sample_to_metric");
  const data::IndexFile rarities(scratch / "index/vocab_rarity/vocab_rarity_sample_to_metric");
  REQUIRE(lengths.count() == 8099 / 13);
  std::string all;
  for (size_t sample = 0; sample < 8099 / 13; ++sample) all += text.substr(13 * sample, 14);
  // "0 sheep, then " and " 1.\n1 sheep, t".
  CHECK(lengths[0] == 14);
  CHECK(lengths[1] == 10);
  double rarity = 0;
  for (const char token : all.substr(14, 14))
    rarity -= std::log(count_of({token}, all) / static_cast<double>(all.size()));
  CHECK(rarities[1] == std::lround(rarity));

  nlohmann::json metrics = nlohmann::json::parse(result.out);
  metrics["length"]["min_difficulty"] = 14;
  scratch.write("c.json",
                "train_batch_size: 2, data_efficiency: {data_sampling: {curriculum_learning: {enabled: true, "
                "curriculum_metrics: " +
                    metrics.dump() + "}}}");
  CHECK(train(scratch, "c.json --model tiny --data text.txt --ranks 2 --steps 3").size() == 3);
  const Result mismatch = scratch.run("drawbar train c.json --model tiny --data text.txt --context 8");
  CHECK(mismatch.status == 2);
  CHECK(mismatch.err == has("length_index_to_sample: it is an index of 623 samples"));
}

}  // namespace
}  // namespace drawbar::test::data_test
