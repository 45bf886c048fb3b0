#include "drawbar/nn/embedding_bag_1d.hpp"

#include <nlohmann/json.hpp>

namespace drawbar::nn {
namespace {

using Options = torch::nn::EmbeddingBagOptions;

void require(bool condition, const std::string& fault) {
  if (!condition) throw InputError("EmbeddingBag1D: " + fault);
}

std::optional<int64_t> padding_row(const Options& options) {
  if (!options.padding_idx()) return std::nullopt;
  const int64_t row = *options.padding_idx() + (*options.padding_idx() < 0 ? options.num_embeddings() : 0);
  require(row >= 0 && row < options.num_embeddings(), "padding_idx must be one of the table's rows");
  return row;
}

std::string params_of(const Options& options) {
  require(!options.max_norm() && !options.scale_grad_by_freq(),
          "it has no max_norm and no scale_grad_by_freq; leave them out");
  const char* other_mode = std::holds_alternative<torch::enumtype::kMax>(options.mode()) ? "max" : "mean";
  nlohmann::json params{{"embedding_dim", options.embedding_dim()},
                        {"mode", std::holds_alternative<torch::enumtype::kSum>(options.mode()) ? "sum" : other_mode},
                        {"sparse", options.sparse()},
                        {"include_last_offset", options.include_last_offset()}};
  if (const auto row = padding_row(options)) params["padding_idx"] = *row;
  return params.dump();
}

// Initializes this rank's columns. It draws full rows, a few at a time, so that the values do not depend on the
// sharding.
at::Tensor fresh_columns(const Options& options, int64_t first, int64_t width) {
  constexpr int64_t rows_at_once = 4096;
  at::Tensor own = at::empty({options.num_embeddings(), width});
  for (const at::Tensor& rows : own.split(rows_at_once))
    rows.copy_(at::randn({rows.size(0), options.embedding_dim()}).narrow(1, first, width));
  if (const auto row = padding_row(options)) own[*row].zero_();
  return own;
}

}  // namespace

EmbeddingBag1DImpl::EmbeddingBag1DImpl(const Options& options, const Config& config, const ModelParallel& layout)
    : layer_(config, "embedding_bag_1d", params_of(options)),
      columns_(options.embedding_dim()),
      first_column_((layout.rank() * (columns_ / layout.size())) +
                    std::min<int64_t>(layout.rank(), columns_ % layout.size())),
      is_sparse_(options.sparse()) {
  require(columns_ >= layout.size(), std::to_string(columns_) + " columns cannot be cut over " +
                                         std::to_string(layout.size()) + " ranks; lower the model-parallel size");
  layer_.spread_over(layout.members(), layout);
  const int64_t width = (columns_ / layout.size()) + (layout.rank() < columns_ % layout.size() ? 1 : 0);
  const at::Tensor& whole = options._weight();
  require(!whole.defined() || whole.sizes().equals({options.num_embeddings(), columns_}),
          "_weight must be the whole table");
  weight = register_parameter(
      "weight", whole.defined() ? whole.detach().narrow(1, first_column_, width).clone(at::MemoryFormat::Contiguous)
                                : fresh_columns(options, first_column_, width));
}

at::Tensor EmbeddingBag1DImpl::forward(const at::Tensor& indices, const at::Tensor& offsets,
                                       const at::Tensor& per_sample_weights) {
  require(!indices.is_floating_point(), "the indices must be integers");
  const auto as = [](const at::Tensor& tensor, at::ScalarType type) {
    return tensor.defined() ? tensor.to(at::kCPU, type) : tensor;
  };
  return layer_.apply("bag",
                      {weight, as(indices, at::kLong), as(offsets, at::kLong), as(per_sample_weights, at::kFloat)})[0];
}

void EmbeddingBag1DImpl::describe(NamedTensors& model) const {
  model.layers.push_back(layer_);
  model.parts.push_back({weight, {weight.size(0), columns_}, {0, first_column_}});
  model.tables.push_back({weight, is_sparse_});
}

}  // namespace drawbar::nn
