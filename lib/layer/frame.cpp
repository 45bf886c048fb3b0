#include "layer/frame.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>

#include "drawbar/error.hpp"
#include "tensor/buffer.hpp"
#include "tensor/device.hpp"

namespace drawbar::nn {
namespace {

constexpr int64_t most_results = int64_t{1} << 20;

void expect(bool condition, const char* rule) {
  if (!condition) throw Error(std::string("the layer plugin broke a rule: ") + rule);
}

uint64_t random_bits(drawbar_frame* /*frame*/) noexcept {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

}  // namespace

Frame::Frame(const tensor::Communicator* group, bool is_training) : group_(group) {
  static constexpr drawbar_layer_host table{
      .struct_size = sizeof(drawbar_layer_host),
      .make = Callbacks::call<&Frame::make>,
      .give = Callbacks::call<&Frame::give>,
      .keep = Callbacks::call<&Frame::keep>,
      .exchange = Callbacks::call<&Frame::exchange>,
      .random = random_bits,
  };
  call_.struct_size = sizeof(drawbar_call);
  call_.host = &table;
  call_.frame = handle();
  call_.rank = group != nullptr ? group->rank() : 0;
  call_.size = group != nullptr ? group->size() : 1;
  call_.is_training = is_training ? 1 : 0;
}

void Frame::set_inputs(at::TensorList inputs) {
  call_.inputs = to_abi(inputs);
  // The inputs are the first entries of `views_`.
  for (size_t next = 0; const at::Tensor& input : inputs) {
    if (input.defined()) views_[next++].abi.needs_gradient = input.requires_grad() ? 1 : 0;
  }
}

void Frame::set_backward_inputs(InputMetas inputs, at::TensorList kept, at::TensorList gradients) {
  std::vector<const drawbar_tensor*>& list = lists_.emplace_back();
  for (const std::optional<InputMeta>& meta : input_metas_.emplace(std::move(inputs))) {
    list.push_back(nullptr);
    if (!meta) continue;
    const drawbar_buffer nowhere{nullptr, c10::multiply_integers(meta->shape),
                                 tensor::abi_type(meta->options.dtype().toScalarType()),
                                 tensor::abi_device(meta->options.device())};
    const drawbar_tensor abi{sizeof(drawbar_tensor), nowhere, meta->shape.data(), std::ssize(meta->shape),
                             meta->needs_gradient ? 1 : 0};
    list.back() = &views_.emplace_back(at::Tensor(), false, abi).abi;
  }
  call_.inputs = {list.data(), std::ssize(list)};
  call_.kept = to_abi(kept);
  call_.gradients = to_abi(gradients);
}

const drawbar_tensor* Frame::add(const at::Tensor& tensor, bool is_made) {
  const drawbar_tensor abi{sizeof(drawbar_tensor), tensor::buffer_of(tensor), tensor.sizes().data(), tensor.dim(), 0};
  if (!tensor.is_cpu()) call_.stream = tensor::current_stream(abi.buffer.device);
  return &views_.emplace_back(tensor, is_made, abi).abi;
}

drawbar_tensors Frame::to_abi(at::TensorList tensors) {
  std::vector<const drawbar_tensor*>& list = lists_.emplace_back();
  for (const at::Tensor& tensor : tensors)
    list.push_back(tensor.defined() ? add(tensor.to_dense().contiguous(), false) : nullptr);
  return {list.data(), std::ssize(list)};
}

const Frame::View& Frame::view_of(const drawbar_tensor* tensor) const {
  const auto found = std::ranges::find(views_, tensor, [](const View& view) { return &view.abi; });
  expect(found != views_.end(), "every tensor must be one of this call");
  return *found;
}

void Frame::make(drawbar_type type, drawbar_device device, const int64_t* shape, int64_t dimensions,
                 const drawbar_tensor** tensor) {
  const at::TensorOptions options = at::dtype(tensor::scalar_type(type)).device(tensor::torch_device(device));
  *tensor = add(at::empty({shape, static_cast<size_t>(dimensions)}, options), true);
}

void Frame::give(int64_t index, const drawbar_tensor* tensor, const drawbar_tensor* rows) {
  const auto place = static_cast<size_t>(index);
  expect(index >= 0 && index < most_results && view_of(tensor).is_made,
         "a result has an index from 0, and comes from make");
  expect(input_metas_ ? place < input_metas_->size() && input_metas_->at(place) : rows == nullptr,
         "a gradient must be that of an input, and only a gradient can have rows");
  given_.resize(std::max(given_.size(), place + 1));
  at::Tensor& result = given_[place] = view_of(tensor).tensor;
  if (rows == nullptr) return;
  result = at::_sparse_coo_tensor_unsafe(view_of(rows).tensor.to(result.device()).unsqueeze(0), result,
                                         input_metas_->at(place)->shape, result.options().layout(at::kSparse), true);
}

void Frame::keep(const drawbar_tensor* tensor) {
  expect(!input_metas_, "only a forward keeps tensors");
  kept_.push_back(view_of(tensor).tensor);
}

void Frame::exchange(const drawbar_collective* const* collectives, int64_t count) {
  std::vector<drawbar_ticket> tickets;
  for (const drawbar_collective* given : std::span(collectives, static_cast<size_t>(count))) {
    const drawbar_collective collective = tensor::read_collective(given);
    if (group_ != nullptr) {
      tickets.push_back(group_->start(collective));
    } else {
      tensor::run_alone(collective);
    }
  }
  for (const drawbar_ticket ticket : tickets) group_->wait(ticket);
}

}  // namespace drawbar::nn
