file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
add_library(drawbar SHARED ${sources})
add_library(Drawbar::drawbar ALIAS drawbar)
target_compile_features(drawbar PUBLIC cxx_std_20)
target_include_directories(drawbar PUBLIC include PRIVATE .)
target_include_directories(drawbar SYSTEM PRIVATE "${XXHASH_FOLDER}")
target_compile_definitions(drawbar PRIVATE BOOST_DLL_USE_STD_FS)
target_link_libraries(drawbar
  PUBLIC drawbar_torch Threads::Threads
  PRIVATE drawbar_simd Boost::headers nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

# For the tools and tests, which may also use the core's inner headers.
add_library(drawbar_internal INTERFACE)
target_include_directories(drawbar_internal INTERFACE .)
target_link_libraries(drawbar_internal INTERFACE drawbar drawbar_sdk Boost::headers nlohmann_json::nlohmann_json)
