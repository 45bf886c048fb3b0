# The package is laid out in build/python as it is in a wheel, with links to its sources.
set(package "${PROJECT_BINARY_DIR}/python/drawbar")
configure_file(_build.py.in "${package}/_build.py" @ONLY)
# These patterns leave out only __pycache__.
file(GLOB sources CONFIGURE_DEPENDS drawbar/[a-z]* drawbar/_[a-zA-Z]* drawbar/__*.py)
file(GLOB stand_in CONFIGURE_DEPENDS drawbar/_stand_in/[a-z]* drawbar/_stand_in/_[a-z]*)
# The stand-in finds the package from its own place, so its folder is a real one.
list(FILTER sources EXCLUDE REGEX "/_stand_in$")
file(MAKE_DIRECTORY "${package}/_stand_in")
# Python would still find the link to a source that has been removed.
file(GLOB links "${package}/*" "${package}/_stand_in/*")
foreach(link IN LISTS links)
  if(NOT EXISTS "${link}")
    file(REMOVE "${link}")
  endif()
endforeach()
foreach(source IN LISTS stand_in)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK "${source}" "${package}/_stand_in/${name}" SYMBOLIC)
endforeach()
foreach(source IN LISTS sources ITEMS "${PROJECT_BINARY_DIR}/bin" "${PROJECT_BINARY_DIR}/lib")
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK "${source}" "${package}/${name}" SYMBOLIC)
endforeach()

# `drawbar export` runs this Python for DeepSpeed's files.
file(CREATE_LINK "${DRAWBAR_PYTHON}" "${PROJECT_BINARY_DIR}/python/built-for" SYMBOLIC)

drawbar_add_objects(drawbar_binding -O1 src)
target_link_libraries(drawbar_binding PUBLIC Drawbar::drawbar "${python_torch_libraries}/libtorch_python.so")
target_include_directories(drawbar_binding SYSTEM PRIVATE "${python_pybind11_headers}" "${python_python_headers}")
set_target_properties(drawbar_binding PROPERTIES CXX_VISIBILITY_PRESET hidden)

add_library(drawbar_module MODULE)
target_link_libraries(drawbar_module PRIVATE drawbar_binding)
set_target_properties(drawbar_module PROPERTIES
  PREFIX "" OUTPUT_NAME _C SUFFIX "${python_module_suffix}" LIBRARY_OUTPUT_DIRECTORY "${package}" INSTALL_RPATH "$ORIGIN/lib")

# The command line as a library, so that `conform` can run inside Python for the plugin c10d.
add_library(drawbar_command MODULE)
target_link_libraries(drawbar_command PRIVATE drawbar_commands drawbar_tools)

add_custom_target(drawbar_python)
add_dependencies(drawbar_python drawbar_module drawbar_command drawbar_programs)

# Any other build installs these only when asked for the component, as the test of the wheel does.
set(only_in_wheel COMPONENT wheel)
if(NOT SKBUILD)
  list(APPEND only_in_wheel EXCLUDE_FROM_ALL)
endif()
install(TARGETS drawbar_module DESTINATION . ${only_in_wheel})
install(TARGETS drawbar_command DESTINATION lib ${only_in_wheel})
install(FILES "${package}/_build.py" DESTINATION . ${only_in_wheel})
# A wheel cannot hold links, so each library goes in once, under the name that it is loaded by.
get_target_property(sorting_location hwy::hwy_contrib LOCATION)
foreach(library "${highway_location}" "${sorting_location}" "${PCRE2_LIBRARY}")
  file(REAL_PATH "${library}" file)
  string(REGEX MATCH "lib[^/]*\\.so\\.[0-9]+" name "${file}")
  install(PROGRAMS "${file}" DESTINATION lib RENAME "${name}" ${only_in_wheel})
endforeach()
