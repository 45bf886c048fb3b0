# Asks the Python that the package is built for about itself and its torch. The answers become the variables python_*.
set(DRAWBAR_PYTHON "" CACHE FILEPATH "A Python with torch, to build the package drawbar for")
if(SKBUILD)
  set(DRAWBAR_PYTHON "${Python_EXECUTABLE}")
endif()
if(NOT DRAWBAR_PYTHON)
  return()
endif()
execute_process(COMMAND "${DRAWBAR_PYTHON}" -E "${PROJECT_SOURCE_DIR}/python/target_python.py"
  OUTPUT_VARIABLE answers COMMAND_ERROR_IS_FATAL ANY)
foreach(key torch_release torch_cuda torch_headers torch_libraries pybind11_headers nccl_folder python_headers module_suffix)
  string(JSON python_${key} GET "${answers}" ${key})
endforeach()
if(NOT SKBUILD)
  return()
endif()

# This replaces find_package(Torch), which for PyPI's torch would insist on a CUDA toolkit.
set(Torch_VERSION ${python_torch_release})
set(Torch_DIR "${python_torch_libraries}")
set(TORCH_INCLUDE_DIRS "${python_torch_headers}" "${python_torch_headers}/torch/csrc/api/include")
add_library(torch SHARED IMPORTED)
set_target_properties(torch PROPERTIES
  IMPORTED_LOCATION "${python_torch_libraries}/libtorch.so"
  INTERFACE_LINK_LIBRARIES "${python_torch_libraries}/libtorch_cpu.so;${python_torch_libraries}/libc10.so"
  INTERFACE_LINK_OPTIONS LINKER:--allow-shlib-undefined
  INTERFACE_COMPILE_DEFINITIONS USE_DISTRIBUTED)

# A process can hold only one NCCL, so the plugin gets torch's.
list(APPEND CMAKE_PREFIX_PATH "${python_nccl_folder}")
if(NOT EXISTS "${python_torch_libraries}/libc10_cuda.so")
  set(DRAWBAR_CUDA OFF CACHE STRING "")
endif()
