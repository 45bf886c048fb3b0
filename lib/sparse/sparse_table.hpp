// Reduces the sparse gradient of an embedding table, without ever making it dense on the wire.
#pragma once

#include "engine/sparse_reducer.hpp"
#include "sparse/rows.hpp"

namespace drawbar::sparse {

// A parameter whose gradient travels as rows and values. Every replica reads the whole table and updates one range of
// its rows. Gradient rows go to their owners, and under a lazy optimizer only the rows that changed come back.
class SparseTable final : public engine::SparseReducer {
 public:
  SparseTable(engine::Parameters& parameters, size_t index, const engine::ReplicaGroup& replicas);

  const engine::Slice& slice() const override { return slice_; }
  void take_gradient(const at::Tensor& gradient) override;
  void scale(double factor) override;
  void reduce() override;
  void end_step() override { micro_batches_.clear(); }
  void publish(bool has_all_changed) override;

 private:
  int64_t first_row_of(int rank) const;
  at::Tensor new_rows(int64_t count, drawbar_type type) const;
  Rows merged(const Rows& rows, drawbar_type type) const;
  Rows own_sum();
  void refresh_model_rows(const Rows& rows) const;

  engine::Parameter* parameter_;
  const engine::ReplicaGroup* replicas_;
  drawbar_types types_;
  int64_t width_;
  at::Tensor table_;
  engine::Slice slice_;
  std::vector<Rows> micro_batches_;
};

// This is the function for StepSettings::make_sparse_reducer.
inline std::unique_ptr<engine::SparseReducer> make_table(engine::Parameters& parameters, size_t index,
                                                         const engine::ReplicaGroup& replicas) {
  return std::make_unique<SparseTable>(parameters, index, replicas);
}

}  // namespace drawbar::sparse
