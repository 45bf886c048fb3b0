// The order of samples behind a Loader.
#pragma once

#include "config/settings.hpp"
#include "data/sampler.hpp"
#include "data/schedules.hpp"
#include "drawbar/loader.hpp"

namespace drawbar::data {

// An endless series of global batches, of which a rank gets its share. So no batch is ever short, and none depends on
// the number of ranks. They are the epochs laid end to end, unless a curriculum picks the samples.
class Stream final : public SampleOrder {
 public:
  struct Source {
    size_t samples;
    int data_rank;
    std::shared_ptr<Position> position;
    std::shared_ptr<const Schedules> schedules;
    std::shared_ptr<const int64_t> finished_steps;
  };

  Stream(Source source, const config::Settings& settings, const LoaderOptions& options);

  void begin_pass() override;
  int64_t pass_length() const override { return end_of_pass_from(0); }
  std::optional<detail::Indices> peek(size_t ahead) override;
  Difficulties advance() override;
  Place place() const override;
  void seek(Place place) override;

 private:
  struct Draw {
    detail::Indices samples;
    std::vector<Cluster> clusters_after;
  };

  int64_t epoch_length() const;
  int64_t end_of_pass_from(int64_t epoch) const;
  int64_t start_of(int64_t epoch) const;
  size_t shuffled(int64_t epoch, int64_t within);
  size_t sample_at(int64_t place);

  Source source_;
  config::Batch batch_;
  LoaderOptions options_;
  bool has_metrics_;
  bool drops_last_;
  std::optional<Sampler> sampler_;
  std::deque<Draw> draws_;                              // the drawn batches, from that of the next micro-batch on
  std::pair<int64_t, at::Tensor> torch_order_{-1, {}};  // the latest epoch that was shuffled like torch, and its order
  int64_t own_position_ = 0;                            // the position at which this loader's pass left the dataset
  int64_t end_ = 0;
};

}  // namespace drawbar::data
