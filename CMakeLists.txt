cmake_minimum_required(VERSION 3.24)
project(Drawbar VERSION 0.1.0 LANGUAGES C CXX)

option(DRAWBAR_TESTS "Define the targets `tests` and `benchmarks`" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
elseif(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  # The build type is the outer project's to choose, but nobody wants these loops unoptimized.
  add_compile_options(-O3 -DNDEBUG)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
set(CMAKE_LINK_DEPENDS_NO_SHARED ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wpedantic;-Wshadow;-Wconversion>")
add_compile_definitions(DRAWBAR_VERSION="${PROJECT_VERSION}")
# An RPATH, unlike a RUNPATH, wins over LD_LIBRARY_PATH, where another LibTorch may lie.
add_link_options(LINKER:--disable-new-dtags)

include(cmake/Cuda.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Objects.cmake)

add_subdirectory(sdk)
add_subdirectory(core)
add_subdirectory(lib)
add_subdirectory(tools)
# Ninja goes roughly in this order, and the many short jobs of the plugins keep all cores busy to the end.
add_subdirectory(plugins)
include(cmake/Install.cmake)
if(NOT PROJECT_IS_TOP_LEVEL)
  # A program that links the library needs them to run.
  add_dependencies(drawbar drawbar_plugins)
endif()
if(DRAWBAR_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
