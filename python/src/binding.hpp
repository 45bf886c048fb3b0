// What the parts of the module drawbar._C share. Each part only forwards to the public C++ API.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

namespace drawbar::python {

namespace py = pybind11;

// For a call that may wait for other ranks, run autograd or print. A callback takes the GIL again.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_process(py::module_& module);
void bind_packages(py::module_& module);
void bind_model(py::module_& module);
void bind_checkpoints(py::module_& module);
void bind_engine(py::module_& module);
void bind_fused(py::module_& module);
void bind_memory(py::module_& module);
void bind_layers(py::module_& module);
void bind_mesh(py::module_& module);

}  // namespace drawbar::python
