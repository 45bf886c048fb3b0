# Gives a LibTorch without CUDA the device "cuda", on the simulated GPU's memory and streams, when LD_PRELOAD names it.
add_library(simulated_libtorch SHARED EXCLUDE_FROM_ALL device.cpp operations.cpp)
target_link_libraries(simulated_libtorch PRIVATE drawbar_torch simulated_cuda)
target_compile_options(simulated_libtorch PRIVATE -O0)
set_target_properties(simulated_libtorch PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/simulated_gpu")
add_dependencies(tests simulated_libtorch)
