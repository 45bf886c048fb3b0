// What pip has installed, and the way back into Python for its optimizer classes.
#include "drawbar/packages.hpp"

#include <ATen/ops/from_blob.h>

#include "binding.hpp"
#include "drawbar/error.hpp"

namespace drawbar::python {
namespace {

// The commands report these failures from C++, where only a message counts.
template <class Work>
auto in_python(const Work& work) {
  const py::gil_scoped_acquire gil;
  try {
    return work();
  } catch (const py::error_already_set& error) {
    const py::module_ errors = py::module_::import("drawbar._errors");
    const auto message = errors.attr("in_one_line")(error.value(), error.trace()).cast<std::string>();
    if (error.matches(errors.attr("InputError"))) throw InputError(message);
    if (error.matches(errors.attr("PeerError"))) throw PeerError(message);
    throw Error(message);
  }
}

OptimizerClass describe_class(const std::string& reference) {
  return in_python([&] {
    using Text = std::optional<std::string>;
    using Option = std::tuple<std::string, std::string, Text, Text, std::string>;
    const auto [name, version, summary, options] =
        py::module_::import("drawbar._packages.classes")
            .attr("describe")(reference)
            .cast<std::tuple<std::string, std::string, std::string, std::vector<Option>>>();
    OptimizerClass described{name, version, summary, {}};
    for (const Option& option : options) described.options.push_back(std::make_from_tuple<ClassOption>(option));
    return described;
  });
}

// Returns each tensor's name, weight and gradient, as views of the caller's memory.
py::list views_of(const std::vector<TrialTensor>& tensors) {
  py::list views;
  for (const auto& [name, shape, weight, gradient] : tensors) {
    auto* values = const_cast<float*>(gradient.data());  // NOLINT(*-const-cast): a tensor cannot be read-only
    views.append(py::make_tuple(name, at::from_blob(weight.data(), shape),
                                gradient.empty() ? at::Tensor() : at::from_blob(values, shape)));
  }
  return views;
}

ClassTrial start_trial(const std::string& reference, const std::vector<TrialTensor>& tensors, const std::string& params,
                       const std::optional<TrialEngine>& engine) {
  return in_python([&] {
    const py::module_ trials = py::module_::import("drawbar._packages.trials");
    const py::list views = views_of(tensors);
    py::object made = engine ? trials.attr("EngineTrial")(reference, views, params, engine->config, engine->meeting)
                             : trials.attr("Trial")(reference, views, params);
    const std::shared_ptr<py::object> trial(new py::object(std::move(made)), [](const py::object* ended) {
      const py::gil_scoped_acquire gil;
      delete ended;
    });
    const auto with_folder = [&](const char* method) {
      return [=](const std::filesystem::path& folder) { in_python([&] { trial->attr(method)(folder); }); };
    };
    const auto step = [trial](const std::vector<TrialTensor>& fed, const std::string& options) {
      in_python([&] { trial->attr("step")(views_of(fed), options); });
    };
    return ClassTrial{step, with_folder("save"), with_folder("load"), trial->attr("couples_tensors").cast<bool>()};
  });
}

}  // namespace

void bind_packages(py::module_& module) {
  module.def("set_packages",
             [](std::vector<std::filesystem::path> folders, std::map<std::string, std::string> classes) {
               set_packages({std::move(folders), std::move(classes), describe_class, start_trial});
             });
}

}  // namespace drawbar::python
