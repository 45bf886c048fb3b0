# Gives a LibTorch without CUDA the device "cuda", on the stand-in's memory and streams, when LD_PRELOAD names it.
add_library(libtorch_stand_in SHARED EXCLUDE_FROM_ALL device.cpp operations.cpp)
target_link_libraries(libtorch_stand_in PRIVATE drawbar_torch cuda_stand_in)
target_compile_options(libtorch_stand_in PRIVATE -O0)
set_target_properties(libtorch_stand_in PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/stand_in")
add_dependencies(tests libtorch_stand_in)
