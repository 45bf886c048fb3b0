# The kernels' own sources, compiled for the CPU with cuda/launch.cuh of this folder.
function(add_kernels_for_cpu target source)
  set(wrapper "${CMAKE_CURRENT_BINARY_DIR}/${target}.cpp")
  file(GENERATE OUTPUT "${wrapper}" CONTENT "#include \"${source}\"\n")
  target_sources(${target} PRIVATE "${wrapper}")
  target_include_directories(${target} BEFORE PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/plugins")
  target_link_libraries(${target} PRIVATE simulated_cuda drawbar_simd)
  # A GPU faults on a misaligned load, so this must too.
  set_source_files_properties("${wrapper}" PROPERTIES
    COMPILE_OPTIONS "-O1;-fno-strict-aliasing;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
  add_dependencies(tests ${target})
endfunction()

# These are copies of the optimizer plugins whose kernels run on the CPU. The tests put them first in the search path.
file(GLOB kernels CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/plugins" "${PROJECT_SOURCE_DIR}/plugins/optimizer/*/kernels.cu")
foreach(source IN LISTS kernels)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME name)
  drawbar_add_plugin(twin ${name} "$<FILTER:$<TARGET_OBJECTS:optimizer_${name}>,EXCLUDE,kernels>")
  add_kernels_for_cpu(twin_${name} "${source}")
  add_dependencies(twin_${name} optimizer_${name})
  set_target_properties(twin_${name} PROPERTIES
    EXCLUDE_FROM_ALL ON OUTPUT_NAME optimizer_${name} LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/simulated_gpu/plugins")
endforeach()
target_link_libraries(twin_fused_adam PRIVATE libtorch_fused_adam)
