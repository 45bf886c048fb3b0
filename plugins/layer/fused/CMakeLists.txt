target_link_libraries(layer_fused PRIVATE hwy::hwy)
if(dnnl_FOUND)
  target_link_libraries(layer_fused PRIVATE DNNL::dnnl OpenMP::OpenMP_CXX)
  target_compile_definitions(layer_fused PRIVATE DRAWBAR_HAS_ONEDNN)
else()
  set_source_files_properties(layer/fused/onednn_matmul.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()
# These Highway targets would add nothing to the next lower instruction set, or have no fixed vector width.
target_compile_definitions(layer_fused PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
set_source_files_properties(layer/fused/dispatch.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
