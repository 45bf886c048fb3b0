// A c10d backend that hands each call to a Python object, since torch lets no Python class be a backend.
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "simulated_gpu/libtorch/device.hpp"

namespace simulated_gpu {
namespace {

using Tensors = std::vector<at::Tensor>;
using Work = c10::intrusive_ptr<c10d::Work>;

// Python has its result ready, and shows it only when `finish` is called.
class Pending final : public c10d::Work {
 public:
  Pending(Tensors outputs, std::function<void()> finish) : outputs_(std::move(outputs)), finish_(std::move(finish)) {}

  bool isCompleted() override { return !finish_; }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    if (const std::function<void()> finish = std::exchange(finish_, {})) finish();
    return true;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  Tensors outputs_;
  std::function<void()> finish_;
};

class Forwarding final : public c10d::Backend {
 public:
  // The target is never freed, since a backend may outlive the interpreter.
  Forwarding(int rank, int size, py::object own) : Backend(rank, size), target(own.release()) {}

  const std::string getBackendName() const override { return "nccl"; }  // NOLINT(readability-const-return-type)
  void setBoundDeviceId(std::optional<at::Device> device) override {
    call<void>("bind", device);
    Backend::setBoundDeviceId(device);
  }
  void eagerConnectSingleDevice(at::Device device) override { call<void>("bind", device); }
  void shutdown() override { call<void>("end", "shutdown"); }
  void abort() override { call<void>("end", "abort"); }

  Work barrier(const c10d::BarrierOptions& /*options*/) override { return start("barrier", {}, {}); }
  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return start("broadcast", tensors, tensors, options.rootRank);
  }
  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return start("all_reduce", tensors, tensors, options.reduceOp);
  }
  Work allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& /*options*/) override {
    return start("all_gather", outputs.at(0), inputs);
  }
  Work _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& /*options*/) override {
    return start("all_gather", {output}, {input});
  }
  Work _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& options) override {
    return start("reduce_scatter", {output}, {input}, options.reduceOp);
  }
  Work alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& received, std::vector<int64_t>& sent,
                     const c10d::AllToAllOptions& /*options*/) override {
    return start("all_to_all", {output}, {input}, received, sent);
  }

  py::handle target;

 private:
  template <class Result>
  Result call(const char* method, const auto&... arguments) const {
    const py::gil_scoped_acquire gil;
    return target.attr(method)(arguments...).template cast<Result>();
  }

  Work start(const char* kind, const Tensors& outputs, const Tensors& inputs, const auto&... details) const {
    return c10::make_intrusive<Pending>(outputs,
                                        call<std::function<void()>>("start", kind, outputs, inputs, details...));
  }
};

}  // namespace

// NOLINTNEXTLINE: pybind11's macro
PYBIND11_MODULE(simulated_backend, module) {
  py::module_::import("torch.distributed");
  py::class_<Forwarding, c10d::Backend, c10::intrusive_ptr<Forwarding>>(module, "Forwarding")
      .def(py::init(
          [](int rank, int size, const py::object& own) { return c10::make_intrusive<Forwarding>(rank, size, own); }))
      .def_property_readonly("options", [](const Forwarding& self) { return py::object(self.target.attr("options")); });
  module.def("on_host", [](const at::Tensor& tensor) {
    drain_stream();
    return on_host(tensor);
  });
  module.def("synchronize", wait_for_gpu);
  module.def("host_waits", simulated_gpu_host_waits);
  module.def("layer_operations", layer_operations);
  module.def("allocated_bytes", allocated_bytes);
  module.def("generator", gpu_generator);
  module.def("current_device", [] { return c10::impl::getDeviceGuardImpl(at::kCUDA)->getDevice().index(); });
  module.def("set_device", [](at::Device gpu) { c10::impl::getDeviceGuardImpl(at::kCUDA)->setDevice(gpu); });
}

}  // namespace simulated_gpu
