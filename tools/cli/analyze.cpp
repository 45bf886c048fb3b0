#include "drawbar/analyze.hpp"

#include <cmath>
#include <iostream>

#include "cli/commands.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"
#include "drawbar/util/progress_bar.hpp"
#include "train/corpus.hpp"

namespace drawbar::cli {
namespace {

using Metric = std::function<int64_t(size_t)>;

// All samples have one size, so a sample's length is that of its longest line or document.
Metric length_metric(const train::Samples& samples, int64_t separator) {
  return [=](size_t sample) {
    int64_t longest = 0;
    for (int64_t run = 0; const int64_t token : samples.tokens_of(sample)) {
      run = token == separator ? 0 : run + 1;
      longest = std::max(longest, run);
    }
    return longest;
  };
}

// A sample's rarity is the sum of -log(frequency) over its tokens, rounded.
Metric rarity_metric(const train::Samples& samples, int64_t vocabulary) {
  std::vector<double> counts(static_cast<size_t>(vocabulary));
  double all = 0;
  util::ProgressBar bar;
  for (size_t sample = 0; sample < samples.size(); ++sample) {
    const std::vector<int64_t> tokens = samples.tokens_of(sample);
    for (const int64_t token : tokens) ++counts[static_cast<size_t>(token)];
    all += static_cast<double>(tokens.size());
    if (bar.is_due())
      bar.show("counting tokens", static_cast<double>(sample) / static_cast<double>(samples.size()), false);
  }
  std::vector<double> surprises(counts.size());
  std::ranges::transform(counts, surprises.begin(), [&](double count) { return std::log(all / count); });
  return [=](size_t sample) {
    double sum = 0;
    for (const int64_t token : samples.tokens_of(sample)) sum += surprises[static_cast<size_t>(token)];
    return std::lround(sum);
  };
}

}  // namespace

int analyze(const AnalyzeRequest& request) {
  const train::ModelSource model = train::find_model(request.model, request.context);
  const train::Samples samples = train::load_corpus(request, model, 1, false).training;
  const int64_t separator = request.separator.value_or(model.tokenizer->encode("\n").back());
  util::Json blocks;
  for (const std::string& name : request.metrics) {
    const Metric metric =
        name == "length" ? length_metric(samples, separator) : rarity_metric(samples, model.shape.vocabulary);
    const MetricIndex index = drawbar::analyze(samples.size(), metric, name, request.out);
    blocks[name] = {{"index_to_sample_path", index.index_to_sample},
                    {"index_to_metric_path", index.index_to_metric},
                    {"difficulty_type", "value"},
                    {"clustering_type", "schedule_based"},
                    {"min_difficulty", index.lowest},
                    {"max_difficulty", index.highest},
                    {"schedule_type", "fixed_linear"},
                    {"schedule_config", {{"total_curriculum_step", 1000}, {"difficulty_step", 1}}}};
    if (index.lowest == index.highest) util::warn("all samples have the same " + name + ", so it cannot order them");
  }
  std::cout << blocks.dump(2, ' ', false, util::Json::error_handler_t::replace) << '\n';
  return 0;
}

}  // namespace drawbar::cli
