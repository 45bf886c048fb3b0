// A layer class has  static constexpr std::array operations,  made with sdk::operation from three const members that
// each take a const Call&: the forward, the backward and the sample. A function of the instance and the call does too.
#pragma once

#include <functional>
#include <vector>

#include "../abi/layer.h"
#include "plugin.hpp"

namespace drawbar::sdk {

constexpr drawbar_device host_memory{DRAWBAR_CPU, 0};

class Tensor {
 public:
  explicit Tensor(const drawbar_tensor* tensor = nullptr) : tensor_(tensor) {}

  explicit operator bool() const { return tensor_ != nullptr; }
  const drawbar_tensor* get() const { return tensor_; }
  const drawbar_buffer& buffer() const { return present().buffer; }
  int64_t count() const { return buffer().count; }
  std::span<const int64_t> shape() const { return {present().shape, static_cast<size_t>(present().dimensions)}; }
  bool needs_gradient() const { return tensor_ != nullptr && tensor_->needs_gradient != 0; }

  drawbar_matrix matrix() const {
    require(shape().size() == 2, "a tensor has " + std::to_string(shape().size()) + " dimensions instead of 2");
    return {buffer(), shape()[0], shape()[1], shape()[1]};
  }

  template <class T>
  std::span<T> values() const {
    constexpr bool is_float = std::is_same_v<const T, const float>;
    static_assert(is_float || std::is_same_v<const T, const int64_t>, "T must be float or int64_t");
    require(buffer().type == (is_float ? DRAWBAR_FP32 : DRAWBAR_INT64) && buffer().device.type == DRAWBAR_CPU,
            is_float ? "a tensor must be fp32 in host memory" : "a tensor must be int64 in host memory");
    return {static_cast<T*>(buffer().data), static_cast<size_t>(count())};
  }

 private:
  const drawbar_tensor& present() const {
    require(tensor_ != nullptr, "an input is missing");
    return *tensor_;
  }

  const drawbar_tensor* tensor_;
};

// Wraps a drawbar_call, and throws where the C functions return a failure.
class Call {
 public:
  explicit Call(const drawbar_call* call) : call_(call) {}

  int rank() const { return call_->rank; }
  int size() const { return call_->size; }
  bool is_training() const { return call_->is_training != 0; }
  void* stream() const { return call_->stream; }
  Tensor input(int64_t index) const { return item(call_->inputs, index); }
  Tensor kept(int64_t index) const { return item(call_->kept, index); }
  Tensor gradient(int64_t output) const { return item(call_->gradients, output); }

  Tensor make(drawbar_type type, drawbar_device device, const std::vector<int64_t>& shape) const {
    const drawbar_tensor* made = nullptr;
    check(call_->host->make(call_->frame, type, device, shape.data(), std::ssize(shape), &made));
    return Tensor(made);
  }
  Tensor make_like(Tensor model, const std::vector<int64_t>& shape) const {
    return make(model.buffer().type, model.buffer().device, shape);
  }

  // Copies floats or int64_t values into a new one-dimensional tensor in host memory.
  template <class T>
  Tensor make_from(const std::vector<T>& values) const {
    const Tensor made =
        make(std::is_same_v<T, float> ? DRAWBAR_FP32 : DRAWBAR_INT64, host_memory, {std::ssize(values)});
    std::ranges::copy(values, made.values<T>().begin());
    return made;
  }

  // Makes an fp32 tensor of random values in [-1, 1), for an operation's `sample`.
  Tensor make_random(const std::vector<int64_t>& shape) const {
    const Tensor made = make(DRAWBAR_FP32, host_memory, shape);
    for (float& value : made.values<float>()) value = (static_cast<float>(random() % 65536) / 32768) - 1;
    return made;
  }

  void give(int64_t index, Tensor tensor, Tensor rows = Tensor()) const {
    check(call_->host->give(call_->frame, index, tensor.get(), rows.get()));
  }
  void keep(std::initializer_list<Tensor> tensors) const {
    for (const Tensor tensor : tensors) check(call_->host->keep(call_->frame, tensor.get()));
  }
  void exchange(std::span<const drawbar_collective> collectives) const {
    std::vector<const drawbar_collective*> list(collectives.size());
    std::ranges::transform(collectives, list.begin(), [](const drawbar_collective& one) { return &one; });
    check(call_->host->exchange(call_->frame, list.data(), std::ssize(list)));
  }
  uint64_t random() const { return call_->host->random(call_->frame); }

 private:
  static Tensor item(drawbar_tensors list, int64_t index) {
    return Tensor(index < list.count ? list.items[index] : nullptr);
  }

  const drawbar_call* call_;
};

// See drawbar_row_mix and drawbar_row_products.
inline void mix_rows(const drawbar_host& host, drawbar_matrix to, drawbar_matrix from, const int64_t* starts = nullptr,
                     const int64_t* sources = nullptr, const float* weights = nullptr) {
  const drawbar_row_mix mix{sizeof(drawbar_row_mix), to, from, starts, sources, weights};
  check(host.mix_rows(&mix));
}
inline void multiply_rows(const drawbar_host& host, drawbar_matrix a, const int64_t* a_rows, drawbar_matrix b,
                          const int64_t* b_rows, std::span<float> products) {
  const drawbar_row_products request{sizeof(drawbar_row_products), a, b, a_rows, b_rows, products.data(),
                                     std::ssize(products)};
  check(host.multiply_rows(&request));
}

namespace detail {
template <class Plugin, auto member>
drawbar_status run_member(void* instance, const drawbar_call* call) {
  return guarded([&] { std::invoke(member, self<const Plugin>(instance), Call(call)); });
}

template <class Plugin>
inline constexpr drawbar_layer layer_table{sizeof(drawbar_layer), null_terminated_pointers<Plugin::operations>.data()};
}  // namespace detail

template <class Plugin, auto forward, auto backward, auto sample>
constexpr drawbar_operation operation(const char* name) {
  return {sizeof(drawbar_operation), name, detail::run_member<Plugin, forward>, detail::run_member<Plugin, backward>,
          detail::run_member<Plugin, sample>};
}

template <class Plugin>
inline constexpr drawbar_plugin layer = detail::descriptor<Plugin>("layer", &detail::layer_table<Plugin>);

}  // namespace drawbar::sdk
