target_link_libraries(communication_nccl PRIVATE drawbar_nccl Threads::Threads)
# NCCL's threads may outlive the plugin's instance.
target_link_options(communication_nccl PRIVATE LINKER:-z,nodelete)
if(SKBUILD)
  # These are the folders where pip puts torch's NCCL and CUDA runtime.
  set(runtime_folders nccl cu${CUDAToolkit_VERSION_MAJOR} cuda_runtime)
  list(TRANSFORM runtime_folders REPLACE ".+" "$ORIGIN/../../../nvidia/\\0/lib")
  set_property(TARGET communication_nccl APPEND PROPERTY INSTALL_RPATH ${runtime_folders})
endif()
