// A text classifier in the manner of fastText: the mean of hashed word n-gram vectors, then one linear layer.
//   drawbar launch --ranks 2 -- text_classifier lines.txt
#include <torch/torch.h>

#include <CLI/CLI.hpp>
#include <drawbar/drawbar.hpp>
#include <drawbar/util/files.hpp>
#include <iostream>
#include <map>
#include <sstream>

namespace {

constexpr std::string_view label_mark = "__label__";

struct Arguments {
  std::string data;
  std::optional<std::string> test_data;
  std::optional<std::string> config;
  int64_t rows = 2'000'000;
  int64_t width = 16;
  size_t ngrams = 2;
  int epochs = 5;
  int tensor_parallel = 1;
};

struct Line {
  std::vector<int64_t> rows;
  int64_t label = 0;
};

struct Batch {
  at::Tensor rows;
  at::Tensor offsets;
  at::Tensor labels;
};

// FNV-1a, which is the same on every machine.
uint64_t hash_on(uint64_t hash, const std::string& word) {
  for (const char c : word + ' ') hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001B3U;
  return hash;
}

std::vector<int64_t> rows_of(const std::vector<std::string>& words, const Arguments& arguments) {
  std::vector<int64_t> rows;
  for (size_t first = 0; first < words.size(); ++first) {
    uint64_t hash = 0xCBF29CE484222325U;
    for (size_t last = first; last < std::min(words.size(), first + arguments.ngrams); ++last) {
      hash = hash_on(hash, words[last]);
      rows.push_back(static_cast<int64_t>(hash % static_cast<uint64_t>(arguments.rows)));
    }
  }
  return rows;
}

// A line with several labels counts under its first.
std::vector<Line> read_lines(const std::string& file, const Arguments& arguments,
                             std::map<std::string, int64_t>& labels) {
  std::istringstream stream(drawbar::util::read_text(file, "labelled text", UINT64_MAX));
  std::vector<Line> lines;
  int64_t number = 0;
  for (std::string text; std::getline(stream, text);) {
    ++number;
    std::istringstream fields(text);
    std::vector<std::string> words;
    std::string label;
    for (std::string word; fields >> word;) {
      if (!word.starts_with(label_mark)) words.push_back(word);
      if (word.starts_with(label_mark) && label.empty()) label = word;
    }
    if (label.empty() && words.empty()) continue;
    if (label.empty())
      throw drawbar::InputError(file + ":" + std::to_string(number) +
                                ": there is no label; write __label__NAME before the text");
    lines.push_back({rows_of(words, arguments), labels.emplace(label, labels.size()).first->second});
  }
  if (lines.empty()) throw drawbar::InputError(file + ": it has no lines; give a file of `__label__NAME text` lines");
  return lines;
}

std::vector<Line> hold_out_every_tenth(std::vector<Line>& lines) {
  std::array<std::vector<Line>, 2> parts;
  for (size_t i = 0; i < lines.size(); ++i) parts.at(i % 10 == 9 ? 1 : 0).push_back(std::move(lines[i]));
  if (parts[1].empty())
    throw drawbar::InputError("there are fewer than 10 lines, so none is held out; give more, or --test");
  lines = std::move(parts[0]);
  return parts[1];
}

Batch batch_of(const std::vector<Line>& lines, at::Device device) {
  std::vector<int64_t> rows;
  std::vector<int64_t> offsets;
  std::vector<int64_t> labels;
  for (const Line& line : lines) {
    offsets.push_back(std::ssize(rows));
    rows.insert(rows.end(), line.rows.begin(), line.rows.end());
    labels.push_back(line.label);
  }
  return {at::tensor(rows, at::kLong).to(device), at::tensor(offsets, at::kLong).to(device),
          at::tensor(labels, at::kLong).to(device)};
}

struct Classifier : torch::nn::Module {
  Classifier(const Arguments& arguments, int64_t labels, const drawbar::Config& config,
             const drawbar::ModelParallel& layout)
      : bag(register_module(
            "bag", drawbar::nn::EmbeddingBag1D(
                       torch::nn::EmbeddingBagOptions(arguments.rows, arguments.width).sparse(true), config, layout))),
        head(register_module("head", torch::nn::Linear(arguments.width, labels))) {
    // Small initial vectors keep the rows that training never sees from drowning the others.
    bag->weight.detach().mul_(0.01);
  }

  at::Tensor forward(const Batch& batch) { return head(bag(batch.rows, batch.offsets)).to(at::kFloat); }

  drawbar::nn::EmbeddingBag1D bag;
  torch::nn::Linear head;
};

void train(const Arguments& arguments) {
  std::map<std::string, int64_t> labels;
  std::vector<Line> lines = read_lines(arguments.data, arguments, labels);
  const std::vector<Line> held_out =
      arguments.test_data ? read_lines(*arguments.test_data, arguments, labels) : hold_out_every_tenth(lines);

  const drawbar::Config config =
      arguments.config ? drawbar::Config::load(*arguments.config) : drawbar::Config::parse(R"({
      "train_batch_size": 48, "sparse_gradients": true, "zero_optimization": {"stage": 2},
      "optimizer": {"type": "sparse_adam", "params": {"lr": 0.01}}})");
  const drawbar::ModelParallel layout(arguments.tensor_parallel);
  torch::manual_seed(0);
  const auto model = std::make_shared<Classifier>(arguments, labels.size(), config, layout);
  drawbar::Engine engine(model, config, {.model_parallel = layout});

  const auto collate = [&](const std::vector<Line>& some) { return batch_of(some, engine.device()); };
  const auto share_right = [&](const Batch& batch) {
    return model->forward(batch).argmax(1).eq(batch.labels).to(at::kDouble).mean();
  };
  for (int epoch = 1; epoch <= arguments.epochs; ++epoch) {
    for (const Batch& batch : engine.loader(lines, collate)) {
      engine.backward(at::cross_entropy_loss(model->forward(batch), batch.labels));
      engine.step();
    }
    const double accuracy = engine.evaluate(held_out, share_right, collate);
    if (engine.rank() == 0) std::cout << "epoch " << epoch << ": held-out accuracy " << accuracy << '\n' << std::flush;
  }
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): the launcher reports it
int main(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Trains a text classifier. Start it with `drawbar launch --ranks N -- text_classifier FILE`.");
  app.option_defaults()->always_capture_default();
  app.add_option("FILE", arguments.data, "Lines of the form `__label__NAME text`")->required();
  app.add_option("--test", arguments.test_data, "Lines to measure on; else every tenth of FILE");
  app.add_option("--config", arguments.config, "A DeepSpeed config; else sparse_adam under ZeRO-2");
  app.add_option("--rows", arguments.rows, "Rows of the table")->check(CLI::PositiveNumber);
  app.add_option("--width", arguments.width, "Columns of the table")->check(CLI::PositiveNumber);
  app.add_option("--ngrams", arguments.ngrams, "Words in the longest n-gram")->check(CLI::Range(1, 16));
  app.add_option("--epochs", arguments.epochs, "Passes over the lines")->check(CLI::PositiveNumber);
  app.add_option("--tensor-parallel", arguments.tensor_parallel, "Ranks that the table's columns are cut over");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  try {
    train(arguments);
  } catch (const drawbar::InputError& error) {
    if (drawbar::world_size() > 1) throw;
    std::cerr << "error: " << error.what() << '\n';
    return 2;
  }
}
