#include "binding.hpp"

// NOLINTNEXTLINE(misc-*, readability-*): the macro's own code
PYBIND11_MODULE(_C, module) {
  drawbar::python::bind_process(module);
  drawbar::python::bind_packages(module);
  drawbar::python::bind_model(module);
  drawbar::python::bind_checkpoints(module);
  drawbar::python::bind_engine(module);
  drawbar::python::bind_fused(module);
  drawbar::python::bind_memory(module);
  drawbar::python::bind_layers(module);
  drawbar::python::bind_mesh(module);
}
