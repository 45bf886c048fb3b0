# The core's objects. lib/ links them into libdrawbar.
add_library(drawbar_core_headers INTERFACE)
target_include_directories(drawbar_core_headers INTERFACE . ../include)
target_link_libraries(drawbar_core_headers INTERFACE drawbar_simd Boost::headers nlohmann_json::nlohmann_json)

drawbar_add_objects(drawbar_core_host -O2 base host)
target_link_libraries(drawbar_core_host PRIVATE drawbar_core_headers)

drawbar_add_objects(drawbar_core_engine -O2 tensor engine)
target_link_libraries(drawbar_core_engine PRIVATE drawbar_core_headers drawbar_torch OpenMP::OpenMP_CXX)
if(TARGET c10_cuda)
  target_link_libraries(drawbar_core_engine PRIVATE c10_cuda)
  target_compile_definitions(drawbar_core_engine PRIVATE DRAWBAR_USES_C10_CUDA)
endif()
