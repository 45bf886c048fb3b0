# Simulates the CUDA runtime and NCCL when LD_PRELOAD names it.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(simulated_cuda SHARED EXCLUDE_FROM_ALL ${sources})
target_include_directories(simulated_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} "${NCCL_INCLUDE_FOLDER}")
target_include_directories(simulated_cuda PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_options(simulated_cuda PRIVATE LINKER:-z,defs LINKER:--as-needed)
set_target_properties(simulated_cuda PROPERTIES UNITY_BUILD ${DRAWBAR_UNITY} LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/simulated_gpu")
add_dependencies(tests simulated_cuda)
