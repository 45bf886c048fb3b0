include(cmake/DrawbarPlugin.cmake)

add_library(drawbar_sdk INTERFACE)
add_library(Drawbar::sdk ALIAS drawbar_sdk)
target_include_directories(drawbar_sdk INTERFACE "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
set_target_properties(drawbar_sdk PROPERTIES EXPORT_NAME sdk)

add_library(drawbar_simd STATIC simd/simd.cpp simd/grouping.cpp)
target_include_directories(drawbar_simd PUBLIC .)
target_link_libraries(drawbar_simd PUBLIC drawbar_sdk PRIVATE hwy::hwy hwy::hwy_contrib)
# Without contraction, a formula gives the same bits at every vector width, and in a loop's scalar tail.
target_compile_options(drawbar_simd INTERFACE "$<$<COMPILE_LANGUAGE:C,CXX>:-fopenmp-simd;-ffp-contract=off>")
set_target_properties(drawbar_simd PROPERTIES CXX_VISIBILITY_PRESET hidden)

# These are the files that `drawbar new-plugin` copies into a new project.
file(GLOB_RECURSE kit CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" include/* cmake/* examples/* project/*)
foreach(file IN LISTS kit)
  configure_file("${file}" "${PROJECT_BINARY_DIR}/share/drawbar/sdk/${file}" COPYONLY)
endforeach()
