file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
add_library(drawbar SHARED ${sources})
add_library(Drawbar::drawbar ALIAS drawbar)
# Programs keep compiling against later releases, but must be compiled again.
set_target_properties(drawbar PROPERTIES SOVERSION ${PROJECT_VERSION})
target_compile_features(drawbar PUBLIC cxx_std_20)
target_include_directories(drawbar PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" PRIVATE .)
target_include_directories(drawbar SYSTEM PRIVATE "${XXHASH_FOLDER}")
target_compile_definitions(drawbar PRIVATE BOOST_DLL_USE_STD_FS)
target_link_libraries(drawbar
  PUBLIC $<BUILD_INTERFACE:drawbar_torch> Threads::Threads
  PRIVATE drawbar_simd Boost::headers nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

if(dnnl_FOUND)
  set_property(SOURCE nn/fused_operations.cpp APPEND PROPERTY COMPILE_DEFINITIONS DRAWBAR_HAS_FUSED)
endif()
if(DRAWBAR_HAS_CUDA)
  target_link_libraries(drawbar PRIVATE drawbar_squares)
  # Its copy of the CUDA runtime must not take the place of LibTorch's.
  target_link_options(drawbar PRIVATE LINKER:--exclude-libs,libcudart_static.a)
  set_property(SOURCE engine/norm.cpp tensor/device.cpp APPEND PROPERTY COMPILE_DEFINITIONS DRAWBAR_HAS_CUDA)
endif()
if(TARGET c10_cuda)
  target_link_libraries(drawbar PRIVATE c10_cuda)
  set_property(SOURCE tensor/device.cpp APPEND PROPERTY COMPILE_DEFINITIONS DRAWBAR_USES_C10_CUDA)
endif()

# For the tools and tests, which may also use the core's inner headers.
add_library(drawbar_internal INTERFACE)
target_include_directories(drawbar_internal INTERFACE .)
target_link_libraries(drawbar_internal INTERFACE drawbar drawbar_sdk Boost::headers nlohmann_json::nlohmann_json)
