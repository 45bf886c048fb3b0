// The layers that are spread over the ranks.
#include "binding.hpp"
#include "drawbar/nn/embedding_bag_1d.hpp"
#include "drawbar/nn/moe.hpp"

namespace drawbar::python {
namespace {

using Forward = std::function<at::Tensor(const at::Tensor&)>;
using MaybeTensor = std::optional<at::Tensor>;

// Its parameters stay with its Python module.
struct PythonExpert : torch::nn::Module {
  explicit PythonExpert(Forward given) : forward(std::move(given)) {}
  Forward forward;
};

std::shared_ptr<nn::MoEImpl> make_moe(int64_t width, const std::function<Forward()>& make_expert, const Config& config,
                                      const std::string& params, const ModelParallel& layout) {
  const auto source = [&] { return nn::Expert(std::make_shared<PythonExpert>(make_expert())); };
  return std::make_shared<nn::MoEImpl>(width, source, config, params, layout);
}

auto run_moe(nn::MoEImpl& layer, const at::Tensor& tokens, const MaybeTensor& used, bool is_training) {
  layer.train(is_training);
  const nn::MoEOutput result = layer.forward(tokens, used.value_or(at::Tensor()));
  return std::tuple(result.output, result.auxiliary_loss, result.expert_counts);
}

std::shared_ptr<nn::EmbeddingBag1DImpl> make_bag(int64_t rows, int64_t columns, const std::string& mode, bool sparse,
                                                 bool include_last_offset, std::optional<int64_t> padding_idx,
                                                 const MaybeTensor& weight, const Config& config,
                                                 const ModelParallel& layout) {
  const std::map<std::string, torch::nn::EmbeddingBagMode> modes{
      {"sum", torch::kSum}, {"mean", torch::kMean}, {"max", torch::kMax}};
  if (!modes.contains(mode)) throw InputError("EmbeddingBag1D: the mode must be sum, mean or max");
  torch::nn::EmbeddingBagOptions options(rows, columns);
  options.mode(modes.at(mode))
      .sparse(sparse)
      .include_last_offset(include_last_offset)
      .padding_idx(padding_idx)
      ._weight(weight.value_or(at::Tensor()));
  return std::make_shared<nn::EmbeddingBag1DImpl>(options, config, layout);
}

at::Tensor run_bag(nn::EmbeddingBag1DImpl& layer, const at::Tensor& indices, const MaybeTensor& offsets,
                   const MaybeTensor& weights) {
  return layer.forward(indices, offsets.value_or(at::Tensor()), weights.value_or(at::Tensor()));
}

}  // namespace

void bind_layers(py::module_& module) {
  py::class_<nn::MoEImpl, std::shared_ptr<nn::MoEImpl>>(module, "MoE")
      .def(py::init(&make_moe))
      .def("forward", run_moe, WithoutGil())
      .def("describe", &nn::MoEImpl::describe)
      .def("aux_loss_weight", &nn::MoEImpl::aux_loss_weight)
      .def("parameters", [](const nn::MoEImpl& layer) { return layer.named_parameters().pairs(); })
      .def("module_names", [](const nn::MoEImpl& layer) { return layer.named_modules("", false).keys(); });

  py::class_<nn::EmbeddingBag1DImpl, std::shared_ptr<nn::EmbeddingBag1DImpl>>(module, "EmbeddingBag1D")
      .def(py::init(&make_bag))
      .def("forward", run_bag, WithoutGil())
      .def("describe", &nn::EmbeddingBag1DImpl::describe)
      .def_readonly("weight", &nn::EmbeddingBag1DImpl::weight);
}

}  // namespace drawbar::python
