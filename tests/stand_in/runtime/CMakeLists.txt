# Stands in for the CUDA runtime and NCCL when LD_PRELOAD names it.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(cuda_stand_in SHARED EXCLUDE_FROM_ALL ${sources})
target_include_directories(cuda_stand_in SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} "${NCCL_INCLUDE_FOLDER}")
target_include_directories(cuda_stand_in PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_options(cuda_stand_in PRIVATE LINKER:-z,defs LINKER:--as-needed)
set_target_properties(cuda_stand_in PROPERTIES UNITY_BUILD ${DRAWBAR_UNITY} LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/stand_in")
add_dependencies(tests cuda_stand_in)
