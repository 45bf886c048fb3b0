// Errors, messages, the config, and this process's place among the ranks.
#include <torch/csrc/Exceptions.h>

#include "binding.hpp"
#include "drawbar/checkpoint.hpp"
#include "drawbar/config.hpp"
#include "drawbar/device.hpp"
#include "drawbar/lazy_tensor.hpp"
#include "drawbar/machine.hpp"
#include "drawbar/model_parallel.hpp"
#include "drawbar/resolved_config.hpp"
#include "drawbar/util/log.hpp"
#include "drawbar/world.hpp"

namespace drawbar::python {
namespace {

// A message may quote a path that is not UTF-8.
py::object text_of(std::string_view message) { return py::bytes(message).attr("decode")("utf-8", "backslashreplace"); }

void raise_own(const char* type, const Error& error) {
  py::set_error(py::module_::import("drawbar._errors").attr(type), text_of(error.what()));
}

void translate(std::exception_ptr exception) {  // NOLINT(performance-unnecessary-value-param): pybind11's signature
  try {
    std::rethrow_exception(exception);
  } catch (const InputError& error) {
    raise_own("InputError", error);
  } catch (const PeerError& error) {
    raise_own("PeerError", error);
  } catch (const Error& error) {
    raise_own("Error", error);
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(exception);
  } catch (const python_error&) {
    torch::translate_exception_to_python(exception);
  }
}

// PyTorch's binding would make any Error a RuntimeError, but passes a Python exception on as it is.
void raise_in_python(const std::exception_ptr& error) {
  const py::gil_scoped_acquire gil;
  translate(error);
  throw py::error_already_set();
}

void set_log_sink(const std::function<void(py::object)>& sink) {
  if (!sink) return util::set_log_sink({});
  util::set_log_sink([sink](std::string_view line) {
    const py::gil_scoped_acquire gil;
    const py::error_scope pending;  // an engine may end, and print, while an exception is on its way
    sink(text_of(line));
  });
}

}  // namespace

void bind_process(py::module_& module) {
  py::register_local_exception_translator(translate);
  translate_errors_with(raise_in_python);
  module.def("set_log_sink", set_log_sink);
  module.def("warn", util::warn, WithoutGil());
  module.def("note", util::note, WithoutGil());
  module.def("catch_stop_signals", catch_stop_signals);
  module.def("leave_stop_signals_to", leave_stop_signals_to);
  module.def("is_launched", is_launched);
  module.def("rank", rank);
  module.def("world_size", world_size);
  module.def("local_rank", local_rank);
  module.def("local_world_size", local_world_size);
  module.def("gpu_count", gpu_count);
  module.def("cpu_has_fast_bf16", cpu_has_fast_bf16);
  module.def("has_own_gpu", has_own_gpu);
  module.def("set_has_own_gpu", set_has_own_gpu);
  module.def("to_device", to_device, WithoutGil());
  module.def("set_placement", set_placement);

  py::class_<Config>(module, "Config")
      .def_static("load", Config::load)
      .def_static("parse", Config::parse)
      .def("set", [](Config& config, const std::string& key, const std::string& value) { config.set(key, value); })
      .def("has", &Config::has)
      .def("json", &Config::json);

  const auto rates = [](const ResolvedConfig& config, int64_t step, double lr, const std::vector<double>& betas,
                        int64_t group, int64_t group_count) {
    Rates scheduled = config.rates(step, {lr, betas}, group, group_count);
    return std::pair(scheduled.lr, std::move(scheduled.betas));
  };
  const auto resolve = [](const Config& config, int ranks, bool has_own_optimizer, bool has_own_scheduler) {
    return ResolvedConfig(config, ranks, false, {true, has_own_optimizer, has_own_scheduler});
  };
  py::class_<ResolvedConfig>(module, "ResolvedConfig")
      .def(py::init(resolve))
      .def_static("for_weights", ResolvedConfig::for_weights, WithoutGil())
      .def("has_optimizer_plugin", &ResolvedConfig::has_optimizer_plugin)
      .def("has_scheduler_plugin", &ResolvedConfig::has_scheduler_plugin)
      .def("optimizer_has_option", &ResolvedConfig::optimizer_has_option)
      .def("json", &ResolvedConfig::json)
      .def("rates", rates)
      .def("difficulty", &ResolvedConfig::difficulty);

  py::class_<ModelParallel>(module, "ModelParallel")
      .def(py::init())
      .def(py::init<int>())
      .def(py::init<std::vector<std::vector<int>>>())
      .def("rank", &ModelParallel::rank)
      .def("data_rank", &ModelParallel::data_rank)
      .def("data_size", &ModelParallel::data_size)
      .def("size", &ModelParallel::size);
}

}  // namespace drawbar::python
