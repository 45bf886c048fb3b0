// Reduces the sparse gradient of an embedding table, without ever making it dense on the wire.
#pragma once

#include "engine/slice.hpp"

namespace drawbar::engine {

// A parameter whose gradient travels as rows and values. Every replica reads the whole table and updates one range of
// its rows. Gradient rows go to their owners, and under a lazy optimizer only the rows that changed come back.
class SparseTable {
 public:
  SparseTable(Parameters& parameters, size_t index, const ReplicaGroup& replicas, const drawbar_types& types);

  // Empty if there are more replicas than rows.
  const Slice& slice() const { return slice_; }

  // After each backward.
  void take_gradient();

  // After a step's last backward: leaves the sum over micro-batches and replicas in the slice.
  void reduce();

  void end_step() { micro_batches_.clear(); }

  // After a step, or after a change to any of the rows.
  void publish(bool has_all_changed);

 private:
  int64_t first_row_of(int rank) const;
  at::Tensor new_rows(int64_t count, drawbar_type type) const;
  tensor::Rows merged(const tensor::Rows& rows, drawbar_type type) const;
  tensor::Rows own_sum();

  Parameter* parameter_;
  const ReplicaGroup* replicas_;
  drawbar_types types_;
  int64_t width_;
  at::Tensor table_;
  Slice slice_;
  std::vector<tensor::Rows> micro_batches_;
};

}  // namespace drawbar::engine
