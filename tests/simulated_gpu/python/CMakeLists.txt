# What tests/python/simulated needs in C++ to give torch.cuda and NCCL to a torch without CUDA.
add_library(simulated_backend MODULE EXCLUDE_FROM_ALL backend.cpp)
target_link_libraries(simulated_backend PRIVATE drawbar_torch simulated_libtorch "${python_torch_libraries}/libtorch_python.so")
target_include_directories(simulated_backend PRIVATE "${PROJECT_SOURCE_DIR}/tests")
target_include_directories(simulated_backend SYSTEM PRIVATE "${python_pybind11_headers}" "${python_python_headers}")
target_compile_options(simulated_backend PRIVATE -O0)
set_target_properties(simulated_backend PROPERTIES
  PREFIX "" CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/simulated_gpu")
add_dependencies(tests simulated_backend)

add_test(NAME simulated_gpu/python
  COMMAND $<TARGET_FILE:drawbar_cli> launch --ranks 2 -- "${DRAWBAR_PYTHON}" -m pytest "${PROJECT_SOURCE_DIR}/tests/python/gpu")
set_tests_properties(simulated_gpu/python PROPERTIES TIMEOUT 900 COST 100 ENVIRONMENT
  "LD_PRELOAD=$<TARGET_FILE:simulated_cuda> $<TARGET_FILE:simulated_libtorch>;PYTHONPATH=${PROJECT_BINARY_DIR}/python:${PROJECT_BINARY_DIR}/simulated_gpu")
