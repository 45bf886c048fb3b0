# Every folder <kind>/<name> is one plugin, built from its sources. What a kind's plugins share is in
# <kind>/common. A folder with a CMakeLists.txt of its own gets to add to its target.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/drawbar")
add_custom_target(drawbar_plugins)

file(GLOB folders CONFIGURE_DEPENDS LIST_DIRECTORIES true RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" */*)
list(FILTER folders EXCLUDE REGEX "/common$")
foreach(folder IN LISTS folders)
  cmake_path(GET folder PARENT_PATH kind)
  cmake_path(GET folder FILENAME name)
  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.c" "${folder}/*.cpp" "${kind}/common/*.cpp")
  drawbar_add_plugin(${kind} ${name} ${sources})
  target_include_directories(${kind}_${name} PRIVATE .)
  target_link_libraries(${kind}_${name} PRIVATE drawbar_simd)
  target_link_options(${kind}_${name} PRIVATE LINKER:--as-needed)
  add_dependencies(drawbar_plugins ${kind}_${name})
  include("${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt" OPTIONAL)
endforeach()
