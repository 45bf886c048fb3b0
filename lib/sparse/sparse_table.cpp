#include "sparse/sparse_table.hpp"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "tensor/buffer.hpp"

namespace drawbar::sparse {
namespace {

using tensor::scalar_type;

// A dense gradient's rows are those with any element that is not zero.
Rows rows_of(const at::Tensor& gradient, const at::Tensor& table) {
  if (!gradient.defined()) return {at::empty({0}, at::kLong), table.new_empty({0, table.size(1)})};
  if (gradient.is_sparse() && gradient.sparse_dim() == 1)
    return {gradient._indices()[0].cpu().contiguous(), gradient._values().contiguous()};
  const at::Tensor dense = gradient.to_dense().contiguous();
  const at::Tensor numbers = dense.ne(0).any(1).nonzero().flatten();
  return {numbers.cpu(), dense.index_select(0, numbers)};
}

}  // namespace

SparseTable::SparseTable(engine::Parameters& parameters, size_t index, const engine::ReplicaGroup& replicas)
    : parameter_(&parameters[index]),
      replicas_(&replicas),
      types_(parameters.types_of(index)),
      width_(parameter_->tensor().size(1)),
      table_(tensor::empty_with_huge_pages(parameter_->tensor().sizes(),
                                           at::dtype(scalar_type(types_.weight)).device(parameters.device()))) {
  parameter_->place(table_.view(-1));
  const int rank = replicas.group.rank();
  const at::Tensor own = table_.slice(0, first_row_of(rank), first_row_of(rank + 1)).view(-1);
  const bool is_lazy = parameter_->layout() == engine::GradientLayout::lazy_sparse;
  slice_ = {index, first_row_of(rank) * width_, true, own,
            own.new_zeros({is_lazy ? 0 : own.numel()}, scalar_type(types_.accumulation))};
  if (is_lazy) slice_.rows = at::empty({0}, at::kLong);
}

int64_t SparseTable::first_row_of(int rank) const { return table_.size(0) * rank / replicas_->group.size(); }

at::Tensor SparseTable::new_rows(int64_t count, drawbar_type type) const {
  return tensor::empty_for_collectives(replicas_->communicator, {count, width_},
                                       table_.options().dtype(scalar_type(type)));
}

Rows SparseTable::merged(const Rows& rows, drawbar_type type) const {
  return sparse::merged(rows, [&](int64_t count) { return new_rows(count, type); });
}

void SparseTable::take_gradient(const at::Tensor& gradient) {
  Rows rows = rows_of(gradient, table_);
  if (rows.values.scalar_type() == at::kDouble) rows.values = rows.values.to(at::kFloat);
  if (replicas_->copies > 1) rows.values = rows.values.div(replicas_->copies);
  // The rows are rounded to the weight dtype even if the model computed in fp32, as dense gradients are.
  micro_batches_.push_back(merged(rows, types_.weight));
}

void SparseTable::scale(double factor) {
  for (Rows& rows : micro_batches_) rows.values = rows.values.mul(factor);
}

Rows SparseTable::own_sum() {
  const std::vector<Rows> parts = std::exchange(micro_batches_, {});
  if (parts.size() == 1) return parts[0];
  std::vector<at::Tensor> numbers;
  std::vector<at::Tensor> values;
  for (const Rows& part : parts) {
    numbers.push_back(part.numbers);
    values.push_back(part.values);
  }
  return merged({at::cat(numbers), at::cat(values)}, types_.accumulation);
}

void SparseTable::reduce() {
  const ProcessGroup& group = replicas_->group;
  const Rows own = own_sum();
  micro_batches_ = {own};  // the sum is kept, in case another backward follows
  const std::span numbers(own.numbers.const_data_ptr<int64_t>(), static_cast<size_t>(own.numbers.numel()));
  const auto rows_before = [&](int rank) { return std::ranges::lower_bound(numbers, first_row_of(rank)); };
  std::vector<int64_t> counts(static_cast<size_t>(group.size()));
  for (int rank = 0; int64_t& count : counts) {
    count = rows_before(rank + 1) - rows_before(rank);
    ++rank;
  }
  const std::string tag = "gradient rows of " + parameter_->name();
  const Rows received{group.all_to_all(own.numbers, counts, tag).first.sub_(first_row_of(group.rank())),
                      group.all_to_all(own.values.to(scalar_type(types_.reduction)), counts, tag).first};
  const Rows sum = merged(received, types_.accumulation);
  if (slice_.rows.defined()) {
    slice_.rows.set_(sum.numbers);
    slice_.gradient.set_(sum.values.view(-1));
  } else {
    write_rows(slice_.gradient.zero_().view({slice_.count() / width_, width_}), sum);
  }
}

void SparseTable::refresh_model_rows(const Rows& rows) const {
  parameter_->refresh_part([&](const at::Tensor& copy) { write_rows(copy, rows); });
}

void SparseTable::publish(bool has_all_changed) {
  const ProcessGroup& group = replicas_->group;
  const std::string tag = "rows of " + parameter_->name();
  if (has_all_changed || !slice_.rows.defined()) {
    for (int rank = 0; rank < group.size(); ++rank)
      group.broadcast(table_.slice(0, first_row_of(rank), first_row_of(rank + 1)), rank, tag);
    return parameter_->refresh();
  }
  const Rows own{slice_.rows.add(first_row_of(group.rank())), new_rows(slice_.rows.numel(), types_.weight)};
  read_rows(table_, own);
  refresh_model_rows(own);
  // In each turn every rank sends to a different peer, so that all ranks copy at the same time.
  for (int turn = 1; turn < group.size(); ++turn) {
    std::vector<int64_t> counts(static_cast<size_t>(group.size()));
    counts[static_cast<size_t>((group.rank() + turn) % group.size())] = own.numbers.numel();
    const Rows changed{group.all_to_all(own.numbers, counts, tag).first,
                       group.all_to_all(own.values, counts, tag).first};
    write_rows(table_, changed);
    refresh_model_rows(changed);
  }
}

}  // namespace drawbar::sparse
