# For the library's own files, and for the tests and tools that may use its private headers.
add_library(drawbar_private_headers INTERFACE)
target_include_directories(drawbar_private_headers INTERFACE .)
target_link_libraries(drawbar_private_headers INTERFACE drawbar_core_headers drawbar_torch)

# Folders are grouped by the headers that they need: none of LibTorch, its tensors, or torch::nn.
# Those that loop over many bytes or elements get -O2.
drawbar_add_objects(drawbar_lib_os -O2 os plugins)
drawbar_add_objects(drawbar_lib_config -O1 config)
drawbar_add_objects(drawbar_lib_loops -O2 access blocks machine sparse)
drawbar_add_objects(drawbar_lib_engine -O1 api checkpoint data distributed offload report)
drawbar_add_objects(drawbar_lib_torch -O1 layer torch)

target_compile_definitions(drawbar_lib_os PRIVATE BOOST_DLL_USE_STD_FS)
target_include_directories(drawbar_lib_os SYSTEM PRIVATE "${XXHASH_FOLDER}")
# The checksum passes over every byte of a checkpoint.
set_source_files_properties(os/checksum.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_link_libraries(drawbar_lib_loops PRIVATE OpenMP::OpenMP_CXX)

add_library(drawbar SHARED $<TARGET_OBJECTS:drawbar_core_host> $<TARGET_OBJECTS:drawbar_core_engine>)
foreach(objects drawbar_lib_os drawbar_lib_config drawbar_lib_loops drawbar_lib_engine drawbar_lib_torch)
  target_link_libraries(${objects} PRIVATE drawbar_private_headers)
  target_sources(drawbar PRIVATE $<TARGET_OBJECTS:${objects}>)
endforeach()
add_library(Drawbar::drawbar ALIAS drawbar)
# Programs keep compiling against later releases, but must be compiled again.
if(NOT SKBUILD)
  set_target_properties(drawbar PROPERTIES SOVERSION ${PROJECT_VERSION})
endif()
target_compile_features(drawbar PUBLIC cxx_std_20)
target_include_directories(drawbar PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(drawbar
  PUBLIC $<BUILD_INTERFACE:drawbar_torch> Threads::Threads
  PRIVATE drawbar_simd OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS} rt)
if(TARGET c10_cuda)
  target_link_libraries(drawbar PRIVATE c10_cuda)
endif()
