#pragma once

#include "config/settings.hpp"
#include "drawbar/loader.hpp"

namespace drawbar::data {

// The epochs, laid end to end, form one stream of samples, and step s takes the s-th global batch of it. So no
// batch is ever short, and none depends on the number of ranks.
class EpochOrder final : public detail::SampleOrder {
 public:
  // `position` counts the micro-batches that this rank has been handed.
  EpochOrder(size_t samples, const config::Batch& batch, bool drops_last, int rank, const LoaderOptions& options,
             std::shared_ptr<int64_t> position);

  void begin_pass() override;
  std::optional<detail::Indices> peek(size_t ahead) override;
  void advance() override { own_position_ = ++*position_; }

 private:
  size_t samples_;
  int64_t epoch_length_;
  config::Batch batch_;
  int rank_;
  LoaderOptions options_;
  std::shared_ptr<int64_t> position_;
  int64_t own_position_ = 0;  // where this pass left it
  int64_t end_ = 0;
};

}  // namespace drawbar::data
